"""A question about an image, through the embedded engine and through transformers' `generate`.

python -m benchmarks.images [--one-tile]

Both run in float32, one after the other, and are warmed up on text. Memory is the peak of the proportional
set size, summed over all of a side's processes. CPU time says more than wall time on a busy machine.
"""

import io
import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
from PIL import Image, ImageDraw

from tests.support.commands import running, serve
from tests.support.images import CHAT, claiming, part, saved, user
from tests.support.models import SMOLVLM

QUESTION, NEW_TOKENS = "Describe this image.", 32
PROCESSOR = {"do_image_splitting": False} if "--one-tile" in sys.argv else {}


def image() -> bytes:
    draw = ImageDraw.Draw(canvas := Image.new("RGB", (640, 480), "white"))
    draw.ellipse((60, 60, 300, 300), "red")
    draw.text((340, 340), "OPEN", "blue", font_size=80)
    return saved(canvas)


@contextmanager
def watching_memory(command, figures):
    done = threading.Event()

    def watch():
        while not done.wait(0.25):
            with suppress(psutil.Error):
                root = psutil.Process(command.process.pid)
                now = sum(each.memory_full_info().pss for each in (root, *root.children(recursive=True)))
                figures["peak_mib"] = max(figures.get("peak_mib", 0), now >> 20)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield
        finally:
            done.set()


def generate():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    model.generate(**processor(text="Hello", return_tensors="pt"), max_new_tokens=2)
    messages = [user({"type": "image"}, {"type": "text", "text": QUESTION})]
    file, times = image(), [(time.perf_counter(), time.process_time())]

    def note_time(_, scores):
        times.append((time.perf_counter(), time.process_time()))
        return scores

    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt", **PROCESSOR)
    output = model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, logits_processor=[note_time]
    )
    read = inputs["input_ids"].shape[1]
    figures = {"first_token_s": times[1][0] - times[0][0], "first_token_cpu_s": times[1][1] - times[0][1]}
    figures |= {"prompt_tokens": read, "text": processor.decode(output[0, read:], skip_special_tokens=True)}
    print("figures", json.dumps(figures))


def theirs():
    figures = {}
    with running(sys.executable, "-m", "benchmarks.images", "--peer", *sys.argv[1:]) as peer:
        with watching_memory(peer, figures):
            peer.process.wait()
        return figures | json.loads(re.search("^figures (.*)", peer.log, re.MULTILINE)[1])


def ours():
    figures = {"text": ""}
    words = SMOLVLM, "--engine", "local", "--dtype", "float32", "--mm-processor-kwargs", json.dumps(PROCESSOR)
    with (
        serve(*words) as server,
        watching_memory(server, figures),
        httpx.Client(base_url=server.url, timeout=900) as http,
    ):
        http.post(CHAT, json={"messages": [user("Hello")], "max_tokens": 2})

        def cpu_s():
            return sum(sum(process.cpu_times()[:2]) for process in server.family())

        body = {"messages": [user(part(image()), QUESTION)], "temperature": 0, "max_tokens": NEW_TOKENS}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started_cpu_s, started_s = cpu_s(), time.perf_counter()
        with http.stream("POST", CHAT, json=body) as answer:
            asked_s = time.perf_counter()  # the image is being encoded now
            assert (
                http.post(CHAT, json={"messages": [user(part(claiming(50_000, 50_000)))]}).status_code == 400
            )
            figures["refusal_s"] = time.perf_counter() - asked_s
            http.post(CHAT, json={"messages": [user("Hi")], "max_tokens": 2}).raise_for_status()
            figures["neighbour_s"] = time.perf_counter() - asked_s - figures["refusal_s"]
            for chunk in (json.loads(line[6:]) for line in answer.iter_lines() if line.startswith("data: {")):
                new = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                if new and not figures["text"]:
                    figures["first_token_s"] = time.perf_counter() - started_s
                    figures["first_token_cpu_s"] = cpu_s() - started_cpu_s
                figures["text"] += new
        figures["prompt_tokens"] = chunk["usage"]["prompt_tokens"]
    return figures


def main():
    peer, own = theirs(), ours()
    for name in ("first_token_s", "first_token_cpu_s", "peak_mib", "prompt_tokens"):
        print(f"{name}: {own[name]:.1f} against {peer[name]:.1f}, {own[name] / peer[name]:.2f} times")
    print(f"a vast image refused in {own['refusal_s']:.3f} s, a neighbour in {own['neighbour_s']:.2f} s")
    print(f"the same text: {own['text'] == peer['text']}\n{own['text']!r}\n{peer['text']!r}")


if __name__ == "__main__":
    generate() if "--peer" in sys.argv else main()
