"""Save a model with a signature for each use of TensorFlow Text, and its answers on varied text.

Run it where tensorflow-text, keras-hub and sentencepiece are installed (keras-hub 0.25
and Keras 3.12 go together). Without options it renews what tests/text holds.
For a longer comparison:

    python scripts/record_text_answers.py --strings 100000 --output /tmp/text.tar.xz
    HEADRACE_TEXT_ANSWERS=/tmp/text.tar.xz pytest tests/text/test_answers.py -k native
"""

from __future__ import annotations

import argparse
import collections
import io
import itertools
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_hub
import numpy as np
import sentencepiece
import tensorflow as tf
import tensorflow_text as text
from keras_hub.src.tokenizers.byte_pair_tokenizer import bytes_to_unicode
from sentencepiece import sentencepiece_model_pb2
from tensorflow_text.python.ops.regex_split_ops import gen_regex_split_ops
from tensorflow_text.python.ops.whitespace_tokenizer import gen_whitespace_tokenizer
from text_samples import LEXICON, samples

from headrace.ir import spans

RECORDED = Path(__file__).parent.parent / "tests" / "text" / "recorded.tar.xz"
BATCH = 1000
TRAINING = [each.decode(errors="ignore").replace("\0", "") for each in samples(1500, seed=1)]
# The order of their alternatives depends on the score of a user's piece.
CLOSE_CALLS = [f"<sep> {word}".encode() for word in LEXICON[:60]]
RANKED_PIECES: list[Any] = []
USER_PIECE_SCORE = -0.1  # whatever the model says
Signature = Callable[[Any], Any]

# Tokenisers of one model share their options, so they race if they run side by side.
tf.config.threading.set_inter_op_parallelism_threads(1)

root = tf.Module()
root.resources = []


def kept(resource: Any) -> Any:
    root.resources.append(resource)
    return resource


def vocabulary(indicator: str = "##") -> list[str]:
    words = LEXICON[:150] + [word[:3] for word in LEXICON[:600]]
    letters = sorted({*"".join(LEXICON[:500]).lower(), *"#.,'-"})
    suffixes = [indicator + piece for piece in letters + [word[-2:] for word in LEXICON[:400]]]
    return [*dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words, *letters, *suffixes])]


def table_of(pieces: list[str], kind: str = "static") -> Any:
    ids = tf.range(len(pieces), dtype=tf.int64)
    if kind == "static":
        return kept(
            tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(pieces, ids), 1)
        )
    table = kept(tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1))
    table.insert(pieces, ids)
    return table


def piece_model(algorithm: str, *, unused: slice = slice(0), **options: Any) -> bytes:
    options = {"character_coverage": 0.98, "hard_vocab_limit": False} | options
    options.setdefault("normalization_rule_name", "identity")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line[:80] for line in TRAINING if line.strip()),
        model_writer=(file := io.BytesIO()),
        model_type=algorithm,
        minloglevel=2,
        vocab_size=300 if algorithm == "word" else 3600,
        **options,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    for piece in model.pieces[unused]:
        piece.type = piece.UNUSED
    return model.SerializeToString()


def arbitrary_ids(x: Any, count: int) -> Any:
    """Sequences that no tokeniser would give."""
    fields = tf.strings.split(x, " ")
    return tf.cast(tf.strings.to_hash_bucket_fast(fields, count), tf.int32)


def normal_forms(x: Any) -> Any:
    return text.case_fold_utf8(x), [
        text.normalize_utf8(x, form) for form in ("NFC", "nfd", "NFKC", "NFKD")
    ]


def source_offsets(x: Any) -> Any:
    results = []
    for form in "NFC", "NFD", "NFKC", "NFKD":
        normal, maps = text.normalize_utf8_with_offsets_map(x, form)
        offsets = tf.ragged.range(-1, tf.cast(tf.strings.length(normal), tf.int64) + 2)
        results += normal, text.find_source_offsets(maps, offsets)
    return results


def by_spaces_and_scripts(x: Any) -> Any:
    codes = tf.strings.unicode_decode(x, "UTF-8", errors="replace")
    splits = tf.cast(codes.row_splits, tf.int32)
    return (
        text.WhitespaceTokenizer().tokenize_with_offsets(x),
        gen_whitespace_tokenizer.whitespace_tokenize_with_offsets(codes.values, splits),
        [text.UnicodeScriptTokenizer(keeps).tokenize_with_offsets(x) for keeps in (False, True)],
    )


def by_patterns(x: Any) -> Any:
    patterns = [(r"\s+", ""), (r"[\p{P}\d]|\s", r"\p{P}"), (r"^a|e+?|\pL\pM+|.$", r"..+")]
    return [text.regex_split_with_offsets(x, *each) for each in patterns]


def by_patterns_of_re2(x: Any) -> Any:
    return (
        text.regex_split_with_offsets(x, r"(?i)\ba|[k-m]\b", "(?i)[al]"),
        gen_regex_split_ops.regex_split_with_offsets(x, r"\s?([a-f]+),?", "ab?"),
        gen_regex_split_ops.regex_split_with_offsets(x, r"\s", ""),
    )


def by_labels(x: Any) -> Any:
    x = tf.strings.unicode_transcode(x, "UTF-8", "UTF-8")  # or the kernels read past the end
    labels = tf.strings.unicode_decode(x, "UTF-8") % 3
    logits = tf.one_hot(labels.to_tensor(), 2)
    return (
        text.SplitMergeTokenizer().tokenize_with_offsets(x, labels, True),
        text.SplitMergeFromLogitsTokenizer(False).tokenize_with_offsets(x, logits),
    )


def small_ops(x: Any) -> Any:
    words, starts, ends = text.WhitespaceTokenizer().tokenize_with_offsets(x)
    joined = {"reduction_type": text.Reduction.STRING_JOIN, "string_separator": "|"}
    return (
        text.ByteSplitter().split_with_offsets(x),
        text.ByteSplitter().split_by_offsets(x, starts, ends),
        text.ngrams(words, 3, **joined),
        text.utf8_binarize(x, word_length=3, bits_per_char=9),
    )


def trimming(x: Any) -> Any:
    segments = [tf.strings.split(x, separator) for separator in (" ", "a", ",")]
    lengths = [tf.strings.length(each) for each in segments]
    trimmer = text.RoundRobinTrimmer(8)
    return (
        trimmer.trim(segments),
        trimmer.generate_mask(lengths),
        text.RoundRobinTrimmer(-1).trim(lengths[:1]),
    )


def bert() -> Signature:
    """As TF Hub's preprocessing models."""
    tokenizer = text.BertTokenizer(table_of(vocabulary()), lower_case=True)

    def run(x: Any) -> Any:
        tokens = tokenizer.tokenize_with_offsets(x)
        trimmed = text.RoundRobinTrimmer(14).trim([tokens[0].merge_dims(1, 2)])
        ids, types = text.combine_segments(trimmed, 2, 3)
        return tokens, text.pad_model_inputs(ids, 16), text.pad_model_inputs(types, 16)

    return run


def wordpiece() -> Signature:
    static, mutable = table_of(vocabulary()), table_of(vocabulary("<continued>"), "mutable")
    tokenizers = [
        text.WordpieceTokenizer(static, max_bytes_per_word=20, token_out_type=tf.string),
        text.WordpieceTokenizer(static, "##", 30, 2, tf.string, None, True),
        text.WordpieceTokenizer(static, token_out_type=tf.string, unknown_token=None),
        text.WordpieceTokenizer(mutable, "<continued>", 100, 0, tf.string, "?", True),
    ]
    return lambda x: [each.tokenize_with_offsets(tf.strings.split(x, " ")) for each in tokenizers]


def fast_wordpiece() -> Signature:
    options = {"token_out_type": tf.string, "no_pretokenization": True}
    whole = text.FastWordpieceTokenizer(vocabulary(), "##", 20, support_detokenization=True)
    spelt = text.FastWordpieceTokenizer(model_buffer=whole._model, token_out_type=tf.string)
    by_word = [
        text.FastWordpieceTokenizer(vocabulary(mark), mark, 30, **options) for mark in ("##", "")
    ]
    return lambda x: (
        whole.tokenize_with_offsets(x),
        spelt.tokenize(x),
        [each.tokenize_with_offsets(tf.strings.split(x, " ")) for each in by_word],
        whole.detokenize(arbitrary_ids(x, len(vocabulary()))),
    )


def fast_normalizer() -> Signature:
    lower, cased = text.FastBertNormalizer(True), text.FastBertNormalizer(False)
    return lambda x: (lower.normalize_with_offsets(x), cased.normalize(x))


def pieces(model: bytes, **options: Any) -> Signature:
    by_id = kept(text.SentencepieceTokenizer(model, **options))
    by_text = kept(text.SentencepieceTokenizer(model, tf.string))
    count = int(by_id.vocab_size())

    def run(x: Any) -> Any:
        ids, tokens = arbitrary_ids(x, count), by_text.tokenize(x)
        return (
            by_id.tokenize_with_offsets(x),
            by_id.detokenize(ids),
            by_id.id_to_string(ids),
            by_id.vocab_size(),
            tokens,
            by_text.string_to_id(tokens),
            by_text.detokenize(tokens),
        )

    return run


def piece_signatures() -> dict[str, Signature]:
    symbols = {"user_defined_symbols": ["<sep>", "##", "'s", "\u00a0\u2000"]}
    usual = piece_model("unigram", normalization_rule_name="nmt_nfkc", **symbols)
    raw = {"remove_extra_whitespaces": False, "byte_fallback": True}
    pairs = piece_model("bpe", unused=slice(300, 500, 3), **raw, **symbols)
    suffixed = piece_model(
        "unigram", unused=slice(269, 359, 3), treat_whitespace_as_suffix=True, byte_fallback=True
    )
    letters = sentencepiece_model_pb2.ModelProto.FromString(
        piece_model("char", add_dummy_prefix=False, unk_surface="?", **symbols)
    )
    letters.normalizer_spec.escape_whitespaces = False
    rules = sentencepiece_model_pb2.ModelProto.FromString(usual).normalizer_spec
    letters.denormalizer_spec.precompiled_charsmap = rules.precompiled_charsmap
    RANKED_PIECES.extend(sentencepiece_model_pb2.ModelProto.FromString(usual).pieces)
    ranked = kept(text.SentencepieceTokenizer(usual, nbest_size=3, return_nbest=True))
    sampler = kept(text.SentencepieceTokenizer(suffixed, nbest_size=-1, alpha=0.1))
    dropping = kept(text.SentencepieceTokenizer(pairs, nbest_size=-1, alpha=1.0))
    fast = [
        text.FastSentencepieceTokenizer(usual, add_bos=True, add_eos=True),
        text.FastSentencepieceTokenizer(piece_model("unigram", **raw), reverse=True, add_bos=True),
    ]
    unmarked = kept(text.SentencepieceTokenizer(piece_model("word", bos_id=-1), add_bos=True))
    return {
        "unigram": pieces(usual, add_bos=True, add_eos=True),
        "unigram_with_suffixes": pieces(suffixed, reverse=True, add_eos=True),
        "piece_pairs": pieces(pairs, add_bos=True),
        "piece_words": pieces(piece_model("word")),
        "piece_characters": pieces(letters.SerializeToString()),
        "fast_pieces": lambda x: [
            (t.tokenize(x), t.detokenize(arbitrary_ids(x, 900))) for t in fast
        ],
        "best_three": ranked.tokenize_with_offsets,
        "sampled": lambda x: (
            sampler.detokenize(sampler.tokenize(x)),
            dropping.tokenize_with_offsets(x),
        ),
        "refused_start": unmarked.tokenize,
        "refused_id": lambda x: ranked.detokenize(arbitrary_ids(x, 10**6)),
        "refused_fast_id": lambda x: fast[0].detokenize(arbitrary_ids(x, 10**6)),
    }


def keras_byte_pairs() -> Signature:
    letter = dict(zip(*bytes_to_unicode()))
    words = [[letter[bytes([byte])] for byte in f" {word}".encode()] for word in LEXICON[:200]]
    merges = []
    for _ in range(300):
        counts = collections.Counter(pair for word in words for pair in itertools.pairwise(word))
        merges.append(merge := " ".join(counts.most_common(1)[0][0]))
        joined = merge.replace(" ", "")
        words = [
            f" {' '.join(word)} ".replace(f" {merge} ", f" {joined} ").split() for word in words
        ]
    tokens = dict.fromkeys(
        [*letter.values(), *(merge.replace(" ", "") for merge in merges), "<|end|>"]
    )
    ids = {token: i for i, token in enumerate(tokens)}
    tokenizer = kept(
        keras_hub.tokenizers.BytePairTokenizer(ids, merges, unsplittable_tokens=["<|end|>"])
    )
    tf.function(tokenizer.tokenize).get_concrete_function(tf.TensorSpec([None], tf.string))
    return lambda x: (found := tokenizer.tokenize(x), tokenizer.detokenize(found))


def keras_wordpiece() -> Signature:
    options = {"lowercase": True, "strip_accents": True, "special_tokens": ["[CLS]"]}
    tokenizer = keras_hub.tokenizers.WordPieceTokenizer(
        vocabulary(), **options, special_tokens_in_strings=True
    )
    return lambda x: (found := tokenizer.tokenize(x), tokenizer.detokenize(found))


def signatures() -> dict[str, Signature]:
    plain = normal_forms, source_offsets, by_spaces_and_scripts, by_patterns, by_patterns_of_re2
    makers = bert, wordpiece, fast_wordpiece, fast_normalizer, keras_byte_pairs, keras_wordpiece
    no_way_back = text.FastWordpieceTokenizer(["[UNK]"], no_pretokenization=True)
    return {
        **{each.__name__: each for each in (*plain, by_labels, small_ops, trimming)},
        **{make.__name__: make() for make in makers},
        **piece_signatures(),
        "refused_form": lambda x: text.normalize_utf8(x, "NFX"),
        "refused_pattern": lambda x: text.regex_split(x, "[a"),
        "refused_detokenizing": lambda x: no_way_back.detokenize(arbitrary_ids(x, 1)),
    }


def traced(signature: Signature) -> Any:
    def run(x: Any) -> dict[str, Any]:
        tensors = tf.nest.flatten(signature(x), expand_composites=True)
        return {f"y{i}": tensor for i, tensor in enumerate(tensors)}

    return tf.function(run).get_concrete_function(tf.TensorSpec([None], tf.string, "x"))


def stored(key: str, tensor: Any) -> dict[str, np.ndarray]:
    if tensor.dtype != tf.string:
        return {key: tensor.numpy()}
    return dict(zip((key, f"{key}.bytes"), spans.encode(np.asarray(tensor.numpy(), object))))


def record(folder: Path, count: int) -> None:
    functions = {name: traced(signature) for name, signature in signatures().items()}
    tf.saved_model.save(
        root,
        str(folder / "model"),
        functions,
        tf.saved_model.SaveOptions(experimental_debug_stripper=True),
    )
    scores = [USER_PIECE_SCORE if x.type == x.USER_DEFINED else x.score for x in RANKED_PIECES]
    np.save(folder / "best_three_scores.npy", scores)
    strings = samples(count, seed=0)
    # Some of TensorFlow Text's kernels crash on a batch with no token.
    batches = [strings[i : i + BATCH] for i in range(0, count, BATCH)]
    batches += [[b"a", b"", b" "], CLOSE_CALLS]
    for number, batch in enumerate(batches):
        arrays = stored("x", x := tf.constant(batch, tf.string))
        for name, function in functions.items():
            try:
                for key, tensor in function(x).items():
                    arrays |= stored(f"{name}/{key}", tensor)
            except tf.errors.OpError as error:
                arrays[f"{name}/error"] = np.array(type(error).__name__)
        np.savez(folder / f"batch{number}.npz", **arrays)


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--strings", type=int, default=100)
    parser.add_argument("--output", type=Path, default=RECORDED)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), arguments.strings)
        with tarfile.open(
            arguments.output, "w:xz", preset=6 if arguments.strings <= BATCH else 0
        ) as archive:
            archive.add(folder, ".", filter=anonymous)
    print(f"Wrote {arguments.output} from tensorflow_text {text.__version__}")


if __name__ == "__main__":
    main()
