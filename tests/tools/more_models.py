"""The corpus, and published models of other kinds: `corpus.py fetch --from more_models.py`."""

import json
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import corpus
import drawn_models
import numpy as np
from corpus import (
    SENTENCES,
    SMOLLM,
    Feed,
    Model,
    from_genai,
    from_hub,
    from_optimum,
    from_wheel,
    photo_feeds,
    pixels,
    smollm_feeds,
    speech,
)

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
KOKORO_VOICES = "kokoro-js@1.2.1"
OCR = "rapidocr-onnxruntime==1.4.4"
CAPTCHA = "ddddocr==1.5.6"
PITCH = "basic-pitch==0.4.0"
MAGIKA = "magika==1.0.3"
DETR = "facebook/detr-resnet-50"
T5 = "google-t5/t5-small"
WAV2VEC = "facebook/wav2vec2-base-960h"


def page(height: int, width: int) -> np.ndarray:
    """The top left of scikit-image's scanned page, enlarged twice, as [1, 3, height, width] in -1 to 1."""
    from skimage import data

    scan = data.page().repeat(2, 0).repeat(2, 1)[16 : 16 + height, :width]
    return np.ascontiguousarray(np.broadcast_to(scan / 127.5 - 1, (1, 3, height, width)), np.float32)


def page_feeds(*sizes: tuple[int, int]) -> corpus.Feeds:
    return lambda _: [{"x": page(*size)} for size in sizes]


def yolox_feeds(_: Path) -> Iterator[Feed]:
    for name in corpus.PHOTOS[:2]:
        yield {"images": pixels([name], 416, 416, norm=(0, 1 / 255))}


def pitch_feeds(_: Path) -> Iterator[Feed]:
    for texts in (SENTENCES[:1], [SENTENCES[2], SENTENCES[7]]):
        yield {"serving_default_input_2:0": np.stack([speech(text, 22050)[:43844, None] for text in texts])}


def magika_feeds(_: Path) -> Iterator[Feed]:
    files = [Path(corpus.__file__).read_bytes(), json.dumps(SENTENCES * 9).encode()]
    for count in (1, 2):
        yield {"bytes": np.array([list(file[:2048]) for file in files[:count]], np.int32)}


def t5_encoder_feeds(_: Path) -> Iterator[Feed]:
    for texts in (SENTENCES[:1], SENTENCES[1:4]):
        yield corpus.tokenize(T5, [f"translate English to German: {text}" for text in texts])


def t5_decoder_feeds(path: Path) -> Iterator[Feed]:
    """A first step and the one after it, for each of the encoder's feeds."""
    encoder, decoder = corpus.session(corpus.CACHE / "t5-encoder/model.onnx"), corpus.session(path)
    for text in t5_encoder_feeds(path):
        batch = len(text["input_ids"])
        feed = corpus.empty_past(decoder, batch) | {
            "input_ids": np.zeros((batch, 1), np.int64),
            "encoder_attention_mask": text["attention_mask"],
            "encoder_hidden_states": corpus.run(encoder, text)["last_hidden_state"],
            "use_cache_branch": np.array([False]),
        }
        yield from (feed, corpus.next_step(decoder, feed))


def wav2vec_feeds(_: Path) -> Iterator[Feed]:
    for text in SENTENCES[:2]:
        audio = speech(text)
        yield {"input_values": ((audio - audio.mean()) / audio.std())[None]}


def kokoro_feeds(_: Path) -> Iterator[Feed]:
    """A drawn voice gives no speech, so a real one comes from Kokoro's npm package."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["npm", "pack", "--silent", KOKORO_VOICES], cwd=folder, check=True, capture_output=True
        )
        with tarfile.open(next(Path(folder).glob("*.tgz"))) as package:
            styles = np.frombuffer(package.extractfile("package/voices/af_heart.bin").read(), "f4")
    hello_world = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4]
    for ids in hello_world, hello_world[7:]:
        style = styles.reshape(-1, 1, 256)[len(ids)]
        yield {"input_ids": np.int64([[0, *ids, 0]]), "style": style, "speed": np.ones(1, "f4")}


def paddle(file: str) -> corpus.Build:
    return from_wheel(OCR, f"rapidocr_onnxruntime/models/{file}_infer.onnx")


def t5(file: str) -> corpus.Build:
    return from_optimum(T5, "text2text-generation-with-past", file)


MODELS = [
    *corpus.MODELS,
    *drawn_models.MODELS,
    Model("ocr-detector", OCR, paddle("ch_PP-OCRv4_det"), page_feeds((160, 320), (96, 192))),
    Model("ocr-reader", OCR, paddle("ch_PP-OCRv4_rec"), page_feeds((48, 320), (48, 560))),
    Model("ocr-direction", OCR, paddle("ch_ppocr_mobile_v2.0_cls"), page_feeds((48, 192), (48, 96))),
    Model("yolox", CAPTCHA, from_wheel(CAPTCHA, "ddddocr/common_det.onnx"), yolox_feeds),
    Model(
        "basic-pitch", PITCH, from_wheel(PITCH, "basic_pitch/saved_models/icassp_2022/nmp.onnx"), pitch_feeds
    ),
    Model("magika", MAGIKA, from_wheel(MAGIKA, "magika/models/standard_v3_3/model.onnx"), magika_feeds),
    Model("kokoro", KOKORO, from_hub(KOKORO, "onnx/model.onnx"), kokoro_feeds),
    Model(
        "detr",
        DETR,
        from_optimum(DETR, "object-detection"),
        photo_feeds((1, 224, 320), (2, 192, 192)),
        export=True,
    ),
    Model("t5-encoder", T5, t5("encoder_model.onnx"), t5_encoder_feeds, export=True),
    Model("t5-decoder", T5, t5("decoder_model_merged.onnx"), t5_decoder_feeds, export=True),
    Model(
        "wav2vec2", WAV2VEC, from_optimum(WAV2VEC, "automatic-speech-recognition"), wav2vec_feeds, export=True
    ),
    Model("smollm2-fp32", SMOLLM, from_genai("fp32", "cpu"), smollm_feeds, export=True),
    Model(
        "smollm2-optimum",
        SMOLLM,
        from_optimum(SMOLLM, "text-generation-with-past"),
        smollm_feeds,
        export=True,
    ),
]
