"""What a config or a live source tells about its values is brought along, or the load is refused."""

import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, average, transforms
from sessinit.tests.helpers import assert_same, randomise, refused, values_of

WORDS, OTHERS = ["good", "bad", "film"], ["bad", "film", "good"]
TEXT = tf.constant([["good film"], ["bad good"]])


def reader(keras, words, is_given, name=None):
    text = keras.layers.TextVectorization(output_sequence_length=2, vocabulary=words if is_given else None, name=name)
    if words and not is_given:
        text.set_vocabulary(words)
    layers = [text, keras.layers.Embedding(5, 2, name="embed"), keras.layers.Dropout(0.1)]
    return keras.Sequential([keras.Input((1,), dtype="string"), *layers])


def as_source(model, form, folder):
    if form != "live":
        model.save(str(folder / f"m.{form}"))
    return model if form == "live" else folder / f"m.{form}"


@pytest.mark.parametrize("form", ["live", "keras"])
@pytest.mark.parametrize("was_given", [True, False])
def test_a_vocabulary_is_brought_along_or_checked(keras, form, was_given, tmp_path):
    saved = reader(keras, WORDS, was_given)
    init = SmartInit(as_source(saved, form, tmp_path), strict=True)
    for model in (reader(keras, OTHERS, False), reader(keras, [], False), reader(keras, WORDS, True)):
        assert not init.init(model).warnings
        assert_same([model(TEXT)], [saved(TEXT)])
    model = reader(keras, OTHERS, True)
    with refused(model.layers[1], "another vocabulary"):
        init.init(model)


def test_the_config_of_a_legacy_file_counts_too(keras, tmp_path):
    path, model = as_source(reader(keras, WORDS, True), "h5", tmp_path), reader(keras, OTHERS, True)
    with refused(model.layers[1], "another vocabulary"):
        SmartInit(path).init(model)


def test_a_renamed_layer_must_have_the_same_words(keras):
    saved, model = reader(keras, WORDS, False, "title"), reader(keras, OTHERS, False, "body")
    with refused(model.layers[1], "another vocabulary"):
        SmartInit(saved).init(model)
    SmartInit(saved, ignore="body").init(model)
    assert model.layers[0].get_vocabulary(False) == OTHERS
    assert SmartInit(saved).init(reader(keras, WORDS, False, "body")).ok


@pytest.mark.parametrize("is_given", [True, False])
def test_a_model_whose_rows_are_remapped_keeps_its_words(keras, is_given, tmp_path):
    saved, model = reader(keras, WORDS, is_given), reader(keras, OTHERS, is_given)
    remap = transforms.remap_vocabulary(saved.layers[0].get_vocabulary(), model.layers[0].get_vocabulary())
    SmartInit(as_source(saved, "keras", tmp_path), transform={"embed/*": remap}).init(model)
    assert_same([model(TEXT)], [saved(TEXT)])


@pytest.mark.parametrize("mode", ["one_hot", "tf_idf"])
def test_a_live_integer_lookup_is_copied(keras, mode):
    def counter(data):
        lookup = keras.layers.IntegerLookup(output_mode=mode)
        lookup.adapt(data)
        return keras.Sequential([keras.Input((1,), dtype="int64"), lookup, keras.layers.Dense(2)])

    saved, model, x = counter([[7], [7], [7], [9]]), counter([[9], [9], [7]]), tf.constant([[7], [9]], tf.int64)
    SmartInit(saved, strict=True).init(model)
    assert_same([model(x)], [saved(x)])


def test_a_live_table_is_copied():
    def module(key):
        made = tf.Module()
        made.w, made.ids = tf.Variable(1.0), tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        made.ids.insert([key], tf.constant([7], tf.int64))
        return made

    SmartInit(module("a"), strict=True).init(model := module("b"))
    assert model.ids.lookup(tf.constant(["a", "b"])).numpy().tolist() == [7, -1]


@pytest.mark.parametrize("form", ["live", "keras"])
@pytest.mark.parametrize("kind", ["BatchNormalization", "LayerNormalization"])
def test_gamma_does_not_go_into_beta(keras, form, kind, tmp_path):
    def network(**switch):
        layers = [keras.layers.Dense(3), getattr(keras.layers, kind)(**switch)]
        return randomise(keras.Sequential([keras.Input((3,)), *layers]))

    saved, model, twin = network(center=False), network(scale=False), network(center=False)
    init = SmartInit(as_source(saved, form, tmp_path))
    with refused(model, "center=False" if form == "keras" else "gamma"):
        init.init(model)
    init.init(twin)
    assert_same(values_of(twin), values_of(saved))


def lookup_model(keras, *lookups):
    words = keras.Input((1,), dtype="string")
    rows = [keras.layers.Embedding(6, 2, name=f"e{index}")(lookup(words)) for index, lookup in enumerate(lookups)]
    return keras.Model(words, keras.layers.Add()(rows) if len(rows) > 1 else rows[0])


def adapted(keras, words, **options):
    lookup = keras.layers.StringLookup(**options)
    lookup.set_vocabulary(words)
    return lookup


@pytest.mark.parametrize("form", ["live", "keras"])
@pytest.mark.parametrize("special", [{"mask_token": ""}, {"num_oov_indices": 0}])
@pytest.mark.parametrize("words", [WORDS, None])
def test_other_special_tokens_are_refused(keras3, form, special, words, tmp_path):
    saved = lookup_model(keras3, keras3.layers.StringLookup(vocabulary=WORDS, **special))
    model = lookup_model(keras3, keras3.layers.StringLookup(vocabulary=words))
    with refused(model, "refused them"):
        SmartInit(as_source(saved, form, tmp_path), ignore_mismatch=True).init(model)


def test_lookups_that_were_made_in_another_order_are_not_swapped(keras3):
    saved = lookup_model(keras3, adapted(keras3, WORDS), adapted(keras3, OTHERS))
    model = lookup_model(keras3, *[adapted(keras3, ["x"]), adapted(keras3, ["y"])][::-1])
    with refused(model, "another vocabulary"):
        SmartInit(saved).init(model)


def test_an_ignored_embedding_does_not_get_the_sources_words(keras3):
    saved = lookup_model(keras3, adapted(keras3, WORDS, name="a"), adapted(keras3, WORDS, name="b"))
    model = lookup_model(keras3, adapted(keras3, OTHERS, name="a"), adapted(keras3, ["x"], name="b"))
    with refused(model, "another vocabulary"):
        SmartInit(saved, ignore="e1").init(model)
    SmartInit(saved, ignore=["e1", "b"]).init(model)
    assert [model.get_layer(name).get_vocabulary(False) for name in "ab"] == [WORDS, ["x"]]


def test_a_file_that_holds_only_some_vocabularies_loads_into_its_own_model(keras3, tmp_path):
    saved, model = (
        lookup_model(keras3, keras3.layers.StringLookup(vocabulary=WORDS), adapted(keras3, OTHERS)) for _ in "ab"
    )
    SmartInit(as_source(saved, "h5", tmp_path), strict=True).init(model)
    assert_same([model(tf.constant([["bad"]]))], [saved(tf.constant([["bad"]]))])


def test_a_vocabulary_alone_is_no_match(keras3):
    saved = lookup_model(keras3, adapted(keras3, WORDS, name="words"))
    layers = [adapted(keras3, WORDS, name="words"), keras3.layers.Embedding(6, 2, name="other")]
    model = keras3.Sequential([keras3.Input((1,), dtype="string"), *layers])
    with refused(model, "none of its weights"):
        SmartInit(saved).init(model)


def test_rows_of_other_words_are_not_averaged(keras3):
    with pytest.raises(SessInitError, match="vocabularies"):
        average([lookup_model(keras3, adapted(keras3, words)) for words in (WORDS, OTHERS)])
