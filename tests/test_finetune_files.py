"""The files of fine-tuning: data as people save it, checkpoints, and the command."""

import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from commands import ON_MLX, ORT_MLX, refusal, task
from made_up_tasks import write
from ort_mlx.training._records import read_records
from small_decoders import build
from tuning import ANSWERS, decoder, encoder, finetune, trained_weights

PAIRS = [{"text1": 'a "b", c', "text2": "é;\nf"}, {"text1": "g", "text2": "h"}]
LINES = "".join(f"{json.dumps(it, ensure_ascii=False)}\n" for it in PAIRS)
TABLE = 'text1,text2\n"a ""b"", c","é;\nf"\ng,h\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return decoder(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n \r\n").rstrip()),
        ("a.csv", TABLE),
        ("a.CSV", "\ufeff\r\n" + TABLE.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", ' Text1 ; TEXT2;\n"a ""b"", c"; "é;\nf";\ng ;h'),
        ("a.tsv", 'text1\ttext2\ra "b", c\t"é;\rf"\rg\th\r'),
    ],
)
def test_data_as_people_save_it_is_the_same(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [it.fields for it in read_records(tmp_path / name)] == PAIRS


GOOD = json.dumps(ANSWERS[0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "column 15, expected a whole JSON object"),
        ("[1]", "it holds a list"),
        ('{"question": "a"}', 'its fields are "question", expected "messages"'),
        ('{"prompt": "a"}', 'expected "completion"'),
        ('{"prompt": "a", "completion": 7}', '"completion" is 7, expected text'),
        ('{"text": " "}', '"text" is " ", expected text'),
        ('{"messages": "a"}', "no list of objects"),
        ('{"messages": [{"role": "human", "content": "a"}]}', "message 1 has the role 'human'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "expected an answer to learn"),
        (json.dumps({"prompt": "a" * 99, "completion": "b"}), "its prompt fills the 32 tokens"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, model, line, message):
    (data := tmp_path / "data.jsonl").write_text(f"{GOOD}\n\n{line}\n{GOOD}")
    with pytest.raises(ValueError, match=f"^line 3 of {data}: .*{message}"):
        finetune(model, data, tmp_path / "out", max_length=32)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('text1,text2\n"a\nb",c\nd,e,f', "line 4 .*3 cells, expected 2"),
        ('text1,text2\na,b\n"c,d\ne,f', "line 3 .*unexpected end"),
        ("text1,text2\na,b\nc", 'line 3 .*"text2" is ""'),
        ("a cat,a dog\nb,c", 'line 2 .*its fields are "a cat", "a dog", expected "text" and "label"'),
        ("text1;text2;score\na;b;high", "line 2 .*the score is 'high'"),
        ("text1,text2,score\na,b,4.2", "line 2 .*expected a number from -1 to 1"),
        ("text,label\na,x\nb,", 'line 3 .*"label" is ""'),
        ("text,label\na,x\nb,x", 'the only class is "x"'),
        ("text1,text2\na,b", "a batch has one pair"),
        ("text1,text2\n", "has no examples"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        finetune(encoder(tmp_path / "model"), tmp_path / "data.csv", tmp_path / "out")


def test_a_score_may_have_a_decimal_comma(tmp_path):
    model, losses = encoder(tmp_path / "model"), []
    for number, text in enumerate(["text1,text2,score\na,b,-0.5", "text1;text2;score\na;b;-0,5"]):
        (data := tmp_path / "data.csv").write_text(text)
        losses.append(finetune(model, data, tmp_path / str(number)))
    assert losses[0] == losses[1]


def test_the_command_trains_and_says_what_it_cut(tmp_path, model):
    data = write(tmp_path / "data", [*ANSWERS, {"text": "a" * 50}])
    flags = ["--data", data, "--output", tmp_path / "out", "--steps", 12, "--learning-rate", 1e-2]
    result = task("finetune", model, *flags, "--max-length", 32, "--validation", 0.2)
    assert "step 12: validation loss" in result.stderr and f"1, as on line 31 of {data}" in result.stderr
    assert result.stdout.endswith(f"is in {tmp_path / 'out/fused'}\n")
    assert task("generate", tmp_path / "out/fused", "-p", "cat 1", "-m", 3).stdout.startswith("no")
    assert "steps is 0, expected an integer of at least 1" in refusal("finetune", model, *flags, "--steps", 0)
    assert "a run with max_length 32, not None" in refusal("finetune", model, *flags)


def test_a_run_that_is_killed_at_any_point_ends_with_the_same_weights(tmp_path):
    model, data = decoder(tmp_path / "model", build("grouped", dtype="f2")), write(tmp_path / "data", ANSWERS)
    flags = [
        "finetune",
        model,
        "--data",
        data,
        "--steps",
        40,
        "--save-every",
        1,
        "--batch-size",
        1,
        "--output",
    ]
    want, checkpoint = (
        task(*flags, tmp_path / "whole").stdout.splitlines()[:2],
        tmp_path / "out/checkpoint.npz",
    )
    for delay, how in [(0, signal.SIGKILL), (0.05, signal.SIGINT), (0.2, signal.SIGKILL)]:
        seen = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        with subprocess.Popen([*ORT_MLX, *map(str, [*flags, tmp_path / "out"]), *ON_MLX]) as run:
            while run.poll() is None and seen == (checkpoint.exists() and checkpoint.stat().st_mtime_ns):
                time.sleep(0.002)
            time.sleep(delay)
            run.send_signal(how)
        assert run.returncode
    # As a kill in the middle of writing leaves them.
    checkpoint.with_suffix(".partial").write_bytes(b"PK")
    (tmp_path / "out/.partial/fused").mkdir(parents=True, exist_ok=True)
    assert task(*flags, tmp_path / "out").stdout.splitlines()[:2] == want
    for name in "adapter.onnx_adapter", "fused/model.onnx.data":
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert sorted(it.name for it in (tmp_path / "out").iterdir()) == sorted(
        it.name for it in (tmp_path / "whole").iterdir()
    )


def test_a_folder_with_other_work_is_left_alone(tmp_path, model):
    data, out = write(tmp_path / "data", ANSWERS), tmp_path / "out"
    (out / "fused").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="has fused and no checkpoint"):
        finetune(model, data, out)
    (out / "fused").rmdir()

    def start_another(_):
        with pytest.raises(FileExistsError, match="another run is writing"):
            finetune(model, data, out)

    finetune(model, data, out, progress=start_another)
    kept, others = trained_weights(out), write(tmp_path / "others", ANSWERS[1:])
    for arguments, settings, message in [
        ((model, others), {}, "with other examples"),
        ((out / "fused", data), {}, "with other weights"),
        ((model, data), {"rank": 2}, "with rank 8, not 2"),
        ((model, data), {"steps": 2}, "expected at least the 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            finetune(*arguments, out, **settings)
    assert np.array_equal(trained_weights(out), kept)
    (out / "checkpoint.npz").write_bytes((out / "checkpoint.npz").read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        finetune(model, data, out)


def test_a_diverging_run_stops_and_keeps_its_checkpoint(tmp_path, model):
    with pytest.raises(FloatingPointError, match="not finite at step 2; try a lower"):
        finetune(model, write(tmp_path / "data", ANSWERS), tmp_path / "out", learning_rate=1e30, save_every=1)
    assert np.isfinite(trained_weights(tmp_path / "out")).all()


def small_run(folder, steps):
    data = write(folder / "data", ANSWERS)
    settings = {"targets": "q0", "rank": 1, "schedule": "constant", "warmup": 0, "eval_every": 2}
    return finetune(decoder(folder / "model"), data, folder / "out", steps=steps, **settings)


@pytest.mark.parametrize("version", [1])
def test_each_version_of_the_checkpoint_goes_on(tmp_path, version):
    """Each file is from `small_run` of 2 steps, by the commit that began its version."""
    (tmp_path / "resumed/out").mkdir(parents=True)
    shutil.copy(
        Path(__file__).parent / f"stored/checkpoint-{version}.npz", tmp_path / "resumed/out/checkpoint.npz"
    )
    assert small_run(tmp_path / "resumed", 4).training == pytest.approx(small_run(tmp_path, 4).training, 1e-4)
