"""The exact score of each project's solution on a range of graphs, and the seconds that training took.

python benchmarks/projects.py FIRST_SEED LAST_SEED
"""

import sys
import time

from course_lib.classroom.projects import project_grpo, project_ilql, project_ppo
from course_lib.core.seeding import seeded
from course_lib.tasks.walks import random_graph

if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    for name, kit in {"ILQL": project_ilql, "PPO": project_ppo, "GRPO": project_grpo}.items():
        for seed in range(first, last + 1):
            start = time.perf_counter()
            with seeded(seed):
                score = kit.TRAIN.exam(kit.TRAIN.solution, random_graph(seed))
            print(f"{name}, graph {seed}: {score:.3f} in {time.perf_counter() - start:.0f} s", flush=True)
