"""`ort-mlx serve`, driven by OpenAI's own client."""

import collections
import http.client
import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from chat_models import TEMPLATE, Babbler, reciter
from commands import refusal, serving
from corpus import MINILM, SENTENCES
from harness import assert_same
from ort_mlx.cli import sources
from ort_mlx.server.marks import Until
from test_task_commands import reference_vectors

CHAT = "/v1/chat/completions"
WEATHER = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": WEATHER}}}]
ARGUMENTS = '{"city": "75", "days": 2}'
# Each template has only what tells its dialect.
RECITALS = {
    "json": (
        "<tool_call>",
        ['Sure.<tool_call>\n{"name": "weather", "arguments":', f" {ARGUMENTS}}}\n</tool_", "call>"],
    ),
    "tags": (
        "<tool_call><function=",
        [
            "<tool",
            "_call>\n<function=weather>\n<parameter=city>\n75\n</parameter>\n",
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        ],
    ),
    "bare": ('tools "parameters": ', ['{"name": "weather", "parameters":', f" {ARGUMENTS}}}"]),
    "broken": ("<tool_call>", ["See <tool_call>", '{"name": "other"}</tool_call> <tool']),
}


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    return Babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def client(babbler):
    with serving(babbler.folder, MINILM, "--max-batch", 4) as it:
        yield it


def user(text):
    return {"role": "user", "content": text}


def ask(client, text, model="any", **settings):
    return client.chat.completions.create(model=model, messages=[user(text)], **settings)


def streamed(client, text, **settings):
    with client.chat.completions.stream(messages=[user(text)], **{"model": "any"} | settings) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def connect(client):
    return http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)


def post(client, path, body, **headers):
    connection = connect(client)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def abandon(client, text, stream, after):
    body = {"messages": [user(text)], "stream": stream}
    (connection := connect(client)).request("POST", CHAT, json.dumps(body))
    time.sleep(after)
    connection.close()


def test_replies_whole_and_streamed(client, babbler):
    assert [it.id for it in client.models.list()] == [str(babbler.folder), MINILM]
    assert client.models.retrieve(MINILM).id == MINILM
    want = babbler.after("u:why\na:", 20)
    for answer in (
        ask(client, [{"type": "text", "text": "why"}], max_tokens=20),
        streamed(client, "why", max_completion_tokens=20, stream_options={"include_usage": True}),
    ):
        [choice], usage = answer.choices, answer.usage
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            want,
            "length",
        )
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 20, 28)


def test_stop_strings(client, babbler):
    want = babbler.after("u:why\na:", 20)
    for way in ask, streamed:
        [choice] = way(client, "why", stop=["never", stop := want[9:13]]).choices
        assert (choice.message.content, choice.finish_reason) == (want[: want.index(stop)], "stop")
        assert way(client, "why", stop=want[-2:] + "!", max_tokens=20).choices[0].message.content == want


def test_marks_are_found_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        pieces = ["".join(rng.choices("abc", k=rng.randint(0, 3))) for _ in range(6)]
        until, text = Until([mark := "".join(rng.choices("ab", k=3))]), "".join(pieces)
        passed = "".join(map(until.add, pieces))
        assert passed + until.held == text and until.is_reached == (mark in text)
        assert passed == text.partition(mark)[0] if until.is_reached else mark.startswith(until.held)


def test_a_seed_repeats_a_sampled_reply(client):
    texts = [
        ask(client, "why", temperature=2, seed=it, max_tokens=20).choices[0].message.content
        for it in (-1, -1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_second_turns_compute_only_their_new_tokens(client, babbler):
    """Also for conversations that take turns, or were answered in one batch."""

    def turn(messages):
        answer = client.chat.completions.create(model="any", messages=messages, max_tokens=30)
        messages += [answer.choices[0].message.model_dump(exclude_none=True), user("and")]
        return answer

    talks = [[user(f"{number}" + "the same " * count)] for number, count in enumerate([222, 30, 40])]
    firsts = [turn(talks[0]), *ThreadPoolExecutor().map(turn, talks[1:])]
    assert firsts[0].usage.prompt_tokens > 2000
    for first, talk in zip(firsts, talks):
        text, second = babbler.tokenizer.apply_chat_template(talk, tokenize=False), turn(talk)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
        assert second.choices[0].message.content[:4] == babbler.after(text, 4)


def test_more_clients_than_the_batch_holds_each_get_their_own_reply(client, babbler):
    texts = [f"number {it}" * (it + 1) for it in range(10)]
    answers = ThreadPoolExecutor(10).map(lambda it: streamed(client, it, max_tokens=12), texts)
    assert [it.choices[0].message.content for it in answers] == [
        babbler.after(f"u:{it}\na:", 12) for it in texts
    ]


def processor_seconds(client):
    user_time, system_time = Path(f"/proc/{client.process}/stat").read_text().split()[13:15]
    return (int(user_time) + int(system_time)) / os.sysconf("SC_CLK_TCK")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stream", [False, True])
def test_the_work_of_clients_that_hang_up_ends(client, stream):
    """They are more than the batch holds, and each would get a reply of over 2,000 tokens."""
    before = processor_seconds(client)
    ask(client, "one whole reply", max_tokens=1000)
    for_one, before = processor_seconds(client) - before, processor_seconds(client)
    collections.deque(ThreadPoolExecutor(12).map(lambda it: abandon(client, str(it), stream, 0.1), range(12)))
    ask(client, "behind them", max_tokens=1)
    time.sleep(for_one)
    assert processor_seconds(client) - before < 2 * for_one


def test_a_short_request_does_not_wait_for_a_long_one(client):
    with ThreadPoolExecutor() as threads, ask(client, "long", stream=True, max_tokens=1000) as long:
        rest = threads.submit(list, long)
        assert ask(client, "short", max_tokens=3).usage.completion_tokens == 3
        assert not rest.done()
        assert rest.result()[-1].choices[0].finish_reason == "length"


def test_bad_requests_are_named(client):
    good = {"messages": [user("hi")], "max_tokens": 1}
    picture = user([{"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}])
    for path, body, status, message in [
        (CHAT, b'{"messages": [', 400, "the body: Invalid JSON"),
        (CHAT, b"\xff", 400, "the body: Invalid JSON"),
        (CHAT, [], 400, "the body is []"),
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, {"messages": [{"role": "cook"}]}, 400, "messages.0.role is 'cook'"),
        (CHAT, {"messages": [picture]}, 400, "type is 'image_url': Input should be 'text'"),
        (CHAT, good | {"max_tokens": 0}, 400, "max_tokens is 0"),
        (CHAT, good | {"top_p": 2, "stream": True}, 400, "top_p is 2.0, expected a number from 0 to 1"),
        (CHAT, good | {"n": 2}, 400, "n is 2"),
        (CHAT, good | {"response_format": {"type": "json_object"}}, 400, "it is not supported"),
        (CHAT, good | {"tools": TOOLS}, 400, "expected a model whose chat template calls them"),
        (CHAT, {"messages": [user("a" * 3000)]}, 400, "the prompt has 3005 tokens"),
        (CHAT, {"messages": [user("a" * 4_000_000)]}, 400, "characters, expected fewer than"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
        ("/v1/embeddings", {"input": ["a", "a " * 600]}, 400, "input 1 has 602 tokens, expected 1 to 512"),
        ("/v1/embeddings", {"input": [1, -1]}, 400, "input 0 has the token -1"),
        ("/v1/audio/transcriptions", {}, 400, "file is missing"),
        ("/v1/other", {}, 404, "Not Found"),
    ]:
        got, text = post(client, path, body)
        assert got == status and message in json.loads(text)["error"]["message"], text
    assert post(client, CHAT, good | {"presence_penalty": 0, "user": "me", "stop": None})[0] == 200


def test_an_oversized_request_is_refused_before_it_is_sent(client):
    assert post(client, CHAT, b"", **{"Content-Length": str(10**9)})[0] == 413


def test_web_pages_cannot_use_a_server_without_a_key(client):
    body = {"messages": [user("hi")], "max_tokens": 1}
    assert post(client, CHAT, body, Origin="https://example.org")[0] == 403
    assert post(client, CHAT, body, Host="example.org")[0] == 400
    assert post(client, CHAT, body, Host="localhost:1")[0] == 200


def test_embeddings(client):
    want = reference_vectors(sources.locate(MINILM).folder, SENTENCES[:3])
    for settings in {}, {"encoding_format": "float"}:
        answer = client.embeddings.create(model=MINILM, input=SENTENCES[:3], **settings)
        assert_same([np.array([it.embedding for it in answer.data], "f4")], [want], 1e-4)
    assert client.embeddings.create(model=MINILM, input=[101, 4067, 102]).usage.prompt_tokens == 3


def test_a_port_that_is_taken_is_named(client, babbler):
    assert "cannot listen on port" in refusal("serve", babbler.folder, "--port", client.base_url.port)


@pytest.fixture(scope="module")
def reciters(tmp_path_factory):
    folders = {
        name: str(reciter(tmp_path_factory.mktemp(name), f"{{# {marks} #}}{TEMPLATE} ", pieces))
        for name, (marks, pieces) in RECITALS.items()
    }
    with serving(*folders.values(), key="secret") as client:
        yield client, folders


def test_the_key_is_required_and_only_served_models_are_used(reciters, babbler):
    client, _ = reciters
    for key in "other", "secre":
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=key).models.list()
    assert post(client, CHAT, {})[0] == 401
    with pytest.raises(openai.NotFoundError, match="expected one of"):
        ask(client, "hi", str(babbler.folder))


@pytest.mark.parametrize("way", [ask, streamed])
def test_tool_calls(reciters, way):
    client, folders = reciters

    def answer(name, **settings):
        [choice] = way(client, "hi", model=folders[name], tools=TOOLS, **settings).choices
        calls = [(it.function.name, it.function.arguments) for it in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    called = [("weather", ARGUMENTS)], "tool_calls"
    assert answer("json") == ("Sure.", *called)
    assert answer("json", tool_choice={"type": "function", "function": {"name": "weather"}}) == ("", *called)
    assert answer("tags") == answer("bare") == ("", *called)
    assert answer("json", tool_choice="none") == ("".join(RECITALS["json"][1]), [], "stop")
    assert answer("broken") == ("".join(RECITALS["broken"][1]), [], "stop")


def test_a_call_and_its_result_reach_the_template(tmp_path):
    calls = "{% for it in messages %}{% for call in it.tool_calls %}{{ call.function.arguments.city }}"
    babbler = Babbler(
        tmp_path,
        "{# <tool_call> #}{{ tools[0].function.name }}" + calls + "{% endfor %}{{ it.content }}{% endfor %}",
    )
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [user("hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    with serving(tmp_path) as client:
        answer = client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=9)
    assert answer.choices[0].message.content == babbler.after("weatherhi75rain", 9)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_mixed_requests_leave_it_right_and_no_larger(client, babbler):
    wants = {
        text: babbler.after(f"u:{text}\na:", 10) for text in (f"text {it} " * (it + 1) for it in range(12))
    }
    vectors = reference_vectors(sources.locate(MINILM).folder, SENTENCES)

    def request(number):
        rng = random.Random(number)
        text, index = rng.choice(list(wants)), rng.randrange(len(SENTENCES))
        if number % 20 == 0:
            abandon(client, text, stream=number % 40 == 0, after=rng.random() / 10)
        elif number % 20 == 10:
            assert (
                post(client, CHAT, json.dumps({"messages": [user(text)]}).encode()[: rng.randrange(30)])[0]
                == 400
            )
        elif number % 5 == 1:
            [got] = client.embeddings.create(model=MINILM, input=SENTENCES[index]).data
            assert_same([np.array(got.embedding, "f4")], [vectors[index]], 1e-4)
        else:
            assert (
                rng.choice([ask, streamed])(client, text, max_tokens=10).choices[0].message.content
                == wants[text]
            )

    def mebibytes_after(numbers):
        collections.deque(ThreadPoolExecutor(8).map(request, numbers))
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{client.process}/status").read_text())[1]) / 1024

    sizes = [mebibytes_after(range(it, it + 250)) for it in range(0, 1250, 250)]
    print("MiB after each 250 requests:", [round(it) for it in sizes])
    assert sizes[-1] - sizes[0] < 0.05 * sizes[0]
