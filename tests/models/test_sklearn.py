"""Real skl2onnx exports answer as scikit-learn does."""

import numpy as np
import pytest
from skl2onnx import convert_sklearn, to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC

from keepgate_models import InputError, ModelError
from support.onnx_models import answer, load

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = load_iris(return_X_y=True)
X = X.astype(np.float32)
CLASSES = {"ids": [3, 7, 10], "names": ["setosa", "Versicolor", "virginica"], "two": [-1, 5, 5]}


@pytest.fixture
def save(tmp_path):
    def save(model):
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return path

    return save


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize(
    "classifier",
    [
        LogisticRegression(max_iter=30),
        RandomForestClassifier(5, random_state=0),
        GradientBoostingClassifier(n_estimators=3),
        GaussianNB(),
        MLPClassifier((4,), max_iter=5, random_state=0),
        CalibratedClassifierCV(LinearSVC(), cv=2),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_a_default_export_loads_unchanged_and_answers_its_own_classes(
    save, classifier, classes, zipmap
):
    classifier.fit(X, np.array(CLASSES[classes])[Y])
    model = load(save(to_onnx(classifier, X[:1], options={id(classifier): {"zipmap": zipmap}})))
    output = answer(model, *X[::10].tolist())
    assert model.labels == classifier.classes_.tolist()
    assert output.predictions == classifier.predict(X[::10]).tolist()
    assert np.exp(output.logits) == pytest.approx(classifier.predict_proba(X[::10]), abs=1e-4)


def test_labels_may_rename_the_classes_but_not_reorder_them(save):
    path = save(to_onnx(GaussianNB().fit(X, np.array([3, 7, 10])[Y]), X[:1]))
    assert answer(load(path, labels=["a", "b", "c"]), X[-1]).predictions == ["c"]
    with pytest.raises(ModelError, match=r"order \[3, 7, 10\]"):
        load(path, labels=[10, 3, 7])


def test_named_features_go_to_their_columns_in_any_key_order(save):
    classifier = make_pipeline(SimpleImputer(), GaussianNB()).fit(X, Y)
    path, names = save(to_onnx(classifier, X[:1])), ["a", "b", "c", "d"]
    model = load(path, features=names)
    example = {"id": "ignored", "d": 1.7, "c": 4.9, "b": 3, "a": 6}
    expected = classifier.predict_proba([[6, 3, 4.9, 1.7]] * 2).max(1)
    assert answer(model, example, [6, 3, 4.9, 1.7]).confidence == pytest.approx(expected, abs=1e-4)
    for bad, cause in [
        ({"a": 1, "b": 2, "d": 4}, "lacks 'c'"),
        (example | {"b": "3"}, "input 'b' has '3'"),
        (example | {"b": None}, r"edge\.allow_missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            model.prepare(bad)
    imputed = answer(load(path, features=names, allow_missing=True), example | {"b": None})
    expected = classifier.predict_proba([[6, np.nan, 4.9, 1.7]]).max(1)
    assert imputed.confidence == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ModelError, match=r"edge\.features names 3 columns"):
        load(path, features=names[:3])


def test_an_input_for_each_column_with_a_category_that_may_be_unknown(save):
    table = np.array([[1.0, "red"], [2.0, "blue"], [3.0, "red"], [4.0, "blue"]], dtype=object)
    columns = ColumnTransformer([("size", "passthrough", [0]), ("colour", OneHotEncoder(), [1])])
    classifier = make_pipeline(columns, LogisticRegression()).fit(table, ["x", "y", "x", "y"])
    types = [("2nd size (cm)", FloatTensorType([None, 1])), ("colour", StringTensorType([None, 1]))]
    model = load(save(convert_sklearn(classifier, initial_types=types)))
    output = answer(
        model, {"2nd size (cm)": 2, "colour": "blue"}, {"_2nd_size__cm_": 2, "colour": "green"}
    )
    assert output.predictions == ["y", None]
    assert output.confidence[0] == pytest.approx(classifier.predict_proba(table)[1, 1], abs=1e-5)
    with pytest.raises(InputError, match="send an object with '_2nd_size__cm_', 'colour'"):
        model.prepare([2, "blue"])
    with pytest.raises(InputError, match="lacks '_2nd_size__cm_'"):
        model.prepare({"2nd size (cm)": 2, "2nd size [cm]": 3, "colour": "blue"})


def test_a_text_pipeline_takes_a_string(save):
    texts = ["good film", "bad film", "very good", "very bad"]
    classifier = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1, 0])
    types, options = [("text", StringTensorType([None]))], {TfidfVectorizer: {"locale": "C"}}
    model = load(save(convert_sklearn(classifier, initial_types=types, options=options)))
    expected = classifier.predict_proba(texts).max(1)
    assert answer(model, *texts).confidence == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("classes", ["ids", "two"])
@pytest.mark.parametrize("classifier", [LinearSVC(), SVC()], ids=["LinearSVC", "SVC"])
def test_margins_without_predict_proba_give_the_right_class_or_a_refusal(save, classifier, classes):
    classifier.fit(X, np.array(CLASSES[classes])[Y])
    try:
        model = load(save(to_onnx(classifier, X[:1])))
    except ModelError as error:
        assert "predict_proba" in str(error)
    else:
        assert answer(model, *X).predictions == classifier.predict(X).tolist()


def test_a_regressor_is_refused(save):
    with pytest.raises(ModelError, match="regressor"):
        load(save(to_onnx(LinearRegression().fit(X, Y), X[:1])))
