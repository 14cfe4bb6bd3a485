import random

from course_lib.runtime.metrics import MetricLog


def test_following_a_log_that_is_written_in_pieces_gives_each_whole_line_once(tmp_path):
    lines = [f'{{"stage": "{"ab"[step % 2]}", "step": {step}}}\n' for step in range(40)]
    text, generator, log = "".join(lines), random.Random(0), MetricLog(tmp_path / "metrics.jsonl", "a")
    news = log.follow()
    for end in sorted([0, *generator.sample(range(len(text)), 60), len(text)]):
        log.path.write_text(text[:end])
        assert [record["step"] for record in next(news)] == list(range(0, text[:end].count("\n"), 2))
