"""Long audio, in the files that people have, through the function, the command and the server."""

import io
import json
import re
import subprocess

import av
import numpy as np
import openai
import ort_mlx
import pytest
from commands import refusal, serving, task
from corpus import PIPER, SENTENCES, VOICE, WHISPER
from harness import EXAMPLES
from ort_mlx.cli import sources
from ort_mlx.generation import Segment
from ort_mlx.generation._audio import decode_audio, read_audio
from ort_mlx.generation._subtitles import FORMATS
from small_decoders import load

RATE = 44100
CODECS = {"wav": "pcm_s16le", "mp3": "libmp3lame", "m4a": "aac", "flac": "flac"}
STORY = """
The village lies at the end of a long valley, where the river turns toward the sea. In winter the road is
often closed, and the post comes by boat. My grandmother kept the only shop there for most of her life. She
sold bread, rope, candles and coffee, and she knew what everyone needed before they asked. Every morning she
walked down to the harbour to count the boats. If one was missing, she would not open the door until it had
come home. People said that she could tell the weather from the sound of the bell across the water. When the
new bridge was built, many families moved to the city, and the school had to close. She stayed, because
somebody had to look after the garden and the old dog. Years later I found her letters in a wooden box under
the stairs. They were full of small things, such as the price of sugar and the names of the children who had
left. Reading them, I understood that she had never been lonely. Last summer we painted the house and opened
the shop again. Visitors come to walk in the hills, and they always want a map and something warm to drink.
In the evening we sit outside and watch the light fade from the mountains. Sometimes a stranger asks who the
woman in the picture is, and then we tell the whole story from the beginning.
"""
SPEAK = """
import sys, numpy
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
voice = PiperVoice.load(*(hf_hub_download(sys.argv[1], sys.argv[2] + it) for it in ("", ".json")))
settings = SynthesisConfig(noise_scale=0, noise_w_scale=0, length_scale=1.2)
pieces = [numpy.pad(it.audio_float_array, (0, 9000)) for it in voice.synthesize(sys.argv[3], settings)]
sys.stdout.buffer.write(numpy.concatenate(pieces).astype("f4").tobytes())
"""


def write(path, left, right):
    with av.open(path, "w") as file:
        stream = file.add_stream(CODECS[path.suffix[1:]], RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.array([left, right], "f4"), "fltp", "stereo")
        frame.sample_rate = RATE
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("ending", CODECS)
def test_both_channels_are_heard_at_whispers_rate(ending, tmp_path):
    low, high = (0.5 * np.sin(2 * np.pi * it * np.arange(2 * RATE) / RATE) for it in (300, 1100))
    samples = read_audio(write(tmp_path / f"my: tön.{ending}", low, high))
    # AAC fills its last frame of 1,024 samples, and has one before the first.
    assert 32000 <= len(samples) <= 32000 + 2 * 1024 * 16000 / RATE
    strengths = np.abs(np.fft.rfft(samples[8000:24000])) / 8000
    assert strengths[[300, 1100]] == pytest.approx([0.25, 0.25], rel=0.1)


def test_what_is_not_audio_gets_one_clear_line(tmp_path):
    (tmp_path / "notes.mp3").write_text("no sound here")
    (tmp_path / "empty.wav").touch()
    for name, message in [
        ("absent.wav", "does not exist"),
        ("notes.mp3", "is not audio"),
        ("empty.wav", "is not audio"),
        ("", "is a folder"),
    ]:
        assert f"{tmp_path / name} {message}" in refusal("transcribe", WHISPER, tmp_path / name)


def test_a_file_cannot_name_another_or_unpack_without_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "private.flac", *np.zeros((2, 3 * RATE)))
    with pytest.raises(ValueError, match="is not audio"):
        decode_audio(io.BytesIO(b"ffconcat version 1.0\nfile private.flac\n"), "it")
    with pytest.raises(ValueError, match="too long, expected at most 2 seconds"):
        decode_audio(io.BytesIO(path.read_bytes()), "it", 2)


def test_subtitles_keep_text_as_text():
    segments = [Segment(0, 59.9996, " a <b>\n\nc --> d", "en"), Segment(3723.04, 3724, " é", "en")]
    assert {name: "".join(FORMATS[name](segments)) for name in ("text", "srt", "vtt")} == {
        "text": "a <b> c --> d\né\n",
        "srt": "1\n00:00:00,000 --> 00:01:00,000\na <b> c -> d\n\n2\n01:02:03,040 --> 01:02:04,000\né\n\n",
        "vtt": "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na &lt;b&gt; c --&gt; d\n\n"
        "01:02:03.040 --> 01:02:04.000\né\n\n",
    }


def spoken(text, rate):
    import soxr

    command = [
        EXAMPLES.parent / "target/corpus-venv/bin/python",
        "-c",
        SPEAK,
        PIPER,
        VOICE,
        " ".join(text.split()),
    ]
    return soxr.resample(np.frombuffer(subprocess.check_output(command), "f4") / 2, 22050, rate)


def words(text):
    return re.findall(r"[a-z0-9']+", text.lower())


def share_of_wrong_words(got, want):
    distances, got, want = list(range(len(words(got)) + 1)), words(got), words(want)
    for word in want:
        before, distances = distances, [distances[0] + 1]
        for index, other in enumerate(got):
            distances.append(min(before[index] + (word != other), before[index + 1] + 1, distances[-1] + 1))
    return distances[-1] / len(want)


@pytest.fixture(scope="module")
def story():
    """The sound, and transformers' own transcript of it."""
    import soxr
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    sound = spoken(f"{STORY} {' '.join(SENTENCES)}", RATE)
    assert len(sound) > 120 * RATE
    processor, model = (
        it.from_pretrained("openai/whisper-tiny")
        for it in (WhisperProcessor, WhisperForConditionalGeneration)
    )
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    heard = processor(soxr.resample(sound, RATE, 16000), sampling_rate=16000, return_tensors="pt", **whole)
    return sound, processor.batch_decode(
        model.generate(**heard, return_timestamps=True), skip_special_tokens=True
    )[0]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["wav", "mp3", "m4a"])
def test_two_minutes_give_the_words_that_transformers_does(story, ending, tmp_path):
    sound, want = story
    task(
        "transcribe",
        WHISPER,
        write(tmp_path / f"story.{ending}", sound, sound / 2),
        "--output",
        saved := tmp_path / "story.json",
    )
    got = json.loads(saved.read_text())
    wrong = share_of_wrong_words(got["text"], want)
    print(f"{len(sound) / RATE:.0f} s, {wrong:.1%} of {len(words(want))} words differ")
    assert wrong <= 0.03 and got["language"] == "en"
    times = [it[side] for it in got["segments"] for side in ("start", "end")]
    assert times == sorted(times) and times[-1] == pytest.approx(len(sound) / RATE, abs=2)


@pytest.mark.full
def test_nothing_is_made_up_in_silence_and_nothing_is_lost_after_it():
    model, rng, speech = (
        load(sources.locate(WHISPER).folder),
        np.random.default_rng(0),
        spoken(SENTENCES[6], 16000),
    )
    hiss, hum = rng.normal(0, 0.005, 40 * 16000), 0.05 * np.sin(np.arange(160_000) / 51)
    for sound in (
        np.zeros(0),
        np.zeros(5),
        np.zeros(40 * 16000),
        hiss,
        hiss * 20,
        hum,
        np.r_[np.zeros(99_000), hum],
    ):
        assert list(ort_mlx.transcribe(model, sound)) == []
    talk = np.r_[hiss * 0, speech, hiss * 0, speech / 3, hiss * 0]
    for sound in talk, talk + rng.normal(0, 0.005, len(talk)):
        segments = list(ort_mlx.transcribe(model, sound))
        assert [words(it.text) for it in segments] == [words(SENTENCES[6])] * 2
        assert [it.start for it in segments] == pytest.approx([40, 80 + len(speech) / 16000], abs=1.5)


@pytest.mark.full
def test_the_server_transcribes(tmp_path):
    path = write(tmp_path / "talk.m4a", *[spoken(SENTENCES[6], RATE)] * 2)
    with serving(WHISPER) as client:
        create = client.audio.transcriptions.create
        with pytest.raises(openai.BadRequestError, match="is not audio"):
            create(model="whisper-1", file=("talk.wav", b"RIFF"))
        assert words(create(model="whisper-1", file=path).text) == words(SENTENCES[6])
        verbose = create(model="whisper-1", file=path, response_format="verbose_json", language="en")
        assert verbose.segments[-1].end == pytest.approx(verbose.duration, abs=1.5)
        assert create(model="whisper-1", file=path, response_format="srt").startswith("1\n00:00:00,000 --> ")
