"""Has a worker draw answers that follow from the model's weights, and waits for it for ever."""

import json
import multiprocessing
import random

from stages import SAMPLES, hash_of_weights, point, report


def generate(answers):
    point("engine")
    draw = random.Random(hash_of_weights())
    answers.put([" ".join(map(str, draw.choices(range(7), k=3))) for _ in range(12)])


forking = multiprocessing.get_context("fork")
forking.Process(target=generate, args=[answers := forking.Queue()]).start()
rows = [{"prompt": "What is 1 + 2 ?", "response": each} for each in answers.get()]
SAMPLES.parent.mkdir(exist_ok=True)
SAMPLES.write_text(json.dumps(rows))
report("rl", "code response length: 3.0, case response length: 3.0", "sample")
