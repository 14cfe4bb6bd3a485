"""Random walks on a small graph: a language in which the best policy can be worked out exactly."""

from course_lib.tasks.walks.frontier import gap_closed, start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import random_walker

__all__ = ["gap_closed", "random_graph", "random_walker", "start_prompts"]
