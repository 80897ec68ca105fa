"""Dense fp64 NumPy and scikit-learn are the truth."""

import shutil
import sys
from pathlib import Path

import fresh_process
import numpy as np
import pandas
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn import kernel_approximation
from sklearn.datasets import make_blobs, make_circles
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.utils.estimator_checks import check_estimator

import outsize
from outsize.kernel import KernelKMeans, KernelRegressor, Nystroem, load

KERNELS = [
    {"kernel": "rbf", "gamma": 0.3},
    {"kernel": "laplacian"},
    {"kernel": "poly", "degree": 2},
    {"kernel": "linear"},
]


def table(count, columns=4, seed=0):
    generator = np.random.default_rng(seed)
    points = generator.normal(size=(count, columns))
    return points, np.sin(2 * points[:, 0]) + points[:, 1] * points[:, 2] / 2 + 3 + generator.normal(0, 0.2, count)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning", "ignore:n_components > n_samples")
@pytest.mark.parametrize("estimator", [KernelKMeans(), Nystroem(), KernelRegressor()], ids=repr)
def test_scikit_learns_own_checks(estimator):
    assert sum(each["status"] == "passed" for each in check_estimator(estimator)) > 40


@given(st.sampled_from(KERNELS), st.integers(0, 99), st.sampled_from(["exact", "nystroem"]))
def test_k_means_is_dense_lloyd(options, seed, algorithm):
    points = table(150, seed=seed)[0]
    gram = pairwise_kernels(points, metric=options["kernel"], **{k: v for k, v in options.items() if k != "kernel"})
    members, labels = np.eye(150, 4), None
    while labels is None or not np.array_equal(members > 0, np.eye(4)[labels]):
        members = members if labels is None else np.eye(4)[labels] / np.bincount(labels)
        distances = gram.diagonal()[:, None] - 2 * gram @ members + (members.T @ gram @ members).diagonal()
        labels = distances.argmin(1)
    found = KernelKMeans(4, init=points[:4], tol=0, algorithm=algorithm, **options).fit(points)
    np.testing.assert_array_equal([found.labels_, found.predict(points)], [labels, labels])
    assert (found.inertia_, -found.score(points)) == pytest.approx((distances.min(1).sum(),) * 2)


def test_k_means_on_many_rows_is_seeded_and_leaves_no_cluster_empty():
    points, truth = make_blobs(
        30_000, centers=[(x, y) for x in (0, 3, 6) for y in (0, 3)], cluster_std=0.2, random_state=1
    )
    first, second = (KernelKMeans(6, max_samples=3000, random_state=0).fit_predict(points) for _ in range(2))
    assert (adjusted_rand_score(truth, first) > 0.99, np.array_equal(first, second)) == (True, True)
    assert len(set(KernelKMeans(5).fit_predict(np.repeat(np.eye(2), 10, 0)))) == 5
    rings, truth = make_circles(300, factor=0.1, noise=0.03, random_state=0)
    assert adjusted_rand_score(truth, KernelKMeans(2, gamma=5, random_state=0).fit_predict(rings)) == 1


@pytest.mark.parametrize(
    "options", [*KERNELS, {"kernel": "cosine"}, {"kernel": lambda a, b, c: (a @ b + c) ** 2, "kernel_params": {"c": 1}}]
)
def test_nystroem_is_scikit_learns(options, tmp_path):
    points = table(60, columns=20)[0]
    found, truth = (
        kind(n_components=15, random_state=3, **options).fit(points)
        for kind in (Nystroem, kernel_approximation.Nystroem)
    )
    np.testing.assert_allclose(
        found.transform(points, out=tmp_path / "features.npy"), truth.transform(points), atol=1e-9
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_repeated_landmarks_change_nothing(dtype):
    points, target = (each.astype(dtype) for each in table(200))
    once, twice = points[:20], np.tile(points[:20], (2, 1))
    features = [Nystroem(landmarks=each).fit_transform(points) for each in (once, twice)]
    np.testing.assert_allclose(*(each @ each.T for each in features), atol=1e-4)
    np.testing.assert_allclose(
        *(KernelRegressor(landmarks=each).fit(points, target).predict(points) for each in (once, twice)), atol=1e-2
    )


@pytest.mark.parametrize("way", ["kmeans", "kernel_kmeans"])
@pytest.mark.parametrize("count", [1000, 3000])
def test_clustered_landmarks_approximate_the_kernel_better(way, count):
    points = table(count)[0]
    gram = pairwise_kernels(points[:500], metric="rbf")
    features = [
        Nystroem(n_components=30, landmarks=each, random_state=0).fit(points).transform(points[:500])
        for each in (way, "uniform")
    ]
    assert np.linalg.norm(gram - features[0] @ features[0].T) < 0.8 * np.linalg.norm(gram - features[1] @ features[1].T)


@given(st.sampled_from(KERNELS), st.integers(0, 99), st.sampled_from([0.1, 1, 10]))
@example(KERNELS[0], 45, 1)  # The multipliers can circle here.
def test_with_all_rows_as_landmarks_it_is_kernel_ridge_and_svr(options, seed, strength):
    (points, target), unseen = table(120, seed=seed), table(30, seed=100)[0]
    weights, targets = np.random.default_rng(seed).uniform(0.1, 2, 120), np.column_stack([target, -2 * target[::-1]])
    found = KernelRegressor(alpha=strength, fit_intercept=False, **options).fit(points, targets, weights)
    np.testing.assert_allclose(
        found.predict(unseen), KernelRidge(strength, **options).fit(points, targets, weights).predict(unseen), atol=1e-6
    )
    if options["kernel"] != "laplacian":
        found = KernelRegressor(loss="epsilon_insensitive", C=strength, tol=1e-9, **options).fit(
            points, target, weights
        )
        truth = SVR(C=strength, tol=1e-7, **{"gamma": "auto", "coef0": 1} | options).fit(points, target, weights)
        np.testing.assert_allclose(found.predict(unseen), truth.predict(unseen), atol=2e-3)


@pytest.mark.parametrize(("dtype", "offset"), [("float64", 1e8), ("float32", 1e3)])
def test_many_rows_with_an_offset_give_ridge_on_the_features(dtype, offset):
    points, target = table(20_000)
    points = (shifted := (points + offset).astype(dtype)).astype(float) - offset
    truth = make_pipeline(kernel_approximation.Nystroem(n_components=150, random_state=0), Ridge(0.1)).fit(
        points, target
    )
    found = KernelRegressor(alpha=0.1, n_components=150, tol=1e-8, random_state=0).fit(shifted, target + offset)
    assert found.n_iter_ > 2
    assert np.abs(found.predict(shifted) - offset - truth.predict(points)).mean() < (
        3e-3 if dtype == "float32" else 1e-4
    )


def test_float32_rows_that_lie_far_apart_give_kernel_ridge():
    points, target = table(200)
    points = (points + 100 * np.sign(points[:, :1])).astype("float32")
    found = KernelRegressor(fit_intercept=False).fit(points, target).predict(points)
    np.testing.assert_allclose(found, KernelRidge(kernel="rbf").fit(wide := points.astype(float), target).predict(wide))


def test_autocast_changes_nothing():
    points, target = (each.astype("float32") for each in table(100))
    model = KernelRegressor(random_state=0)
    with torch.autocast("cpu"):
        found = model.fit(points, target).predict(points)
    np.testing.assert_array_equal(found, model.fit(points, target).predict(points))


def test_every_kind_of_input_gives_the_same_model(tmp_path):
    points, target = (each.astype("float32") for each in table(300))
    (frame := pandas.DataFrame(points, columns=list("abcd"))).assign(y=target).to_parquet(tmp_path / "table.parquet")
    np.save(tmp_path / "points.npy", points)
    truth = KernelRegressor(n_components=40, random_state=0).fit(points, target).predict(points)
    for data, y in [
        (frame, target),
        (np.load(tmp_path / "points.npy", "r"), target),
        (outsize.data.open(tmp_path / "table.parquet", target="y"), None),
    ]:
        np.testing.assert_allclose(
            KernelRegressor(n_components=40, random_state=0).fit(data, y).predict(data), truth, atol=1e-4
        )
    points[200, 1] = np.nan
    np.save(tmp_path / "spoiled.npy", points)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        KernelRegressor(n_components=40).fit(np.load(tmp_path / "spoiled.npy", "r"), target)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be replaced there")
def test_a_memory_map_keeps_its_rows_when_its_file_is_replaced_or_deleted(tmp_path):
    (points, target), path = table(100), tmp_path / "features.npy"
    features = Nystroem(n_components=10).fit(points)
    mapped = features.transform(points, out=path)
    model = KernelRegressor(n_components=10).fit(mapped, target)
    truth = model.predict(mapped)
    features.transform(-points, out=path)
    np.testing.assert_allclose(model.predict(mapped), truth)
    path.unlink()
    np.testing.assert_allclose(model.predict(mapped), truth)


@pytest.mark.parametrize(
    "estimator",
    [Nystroem(n_components=9), KernelKMeans(2), KernelKMeans(2, init=np.eye(2, 4)), KernelRegressor(n_components=1)],
    ids=["features", "seeded", "given", "regressor"],
)
def test_a_kernel_that_gives_nan_is_an_error(estimator):
    points, target = table(50)
    with pytest.raises(ValueError, match="overflows"):
        estimator.set_params(kernel="poly", degree=1.5, coef0=0).fit(points, target)


def test_in_a_pipeline_and_a_grid_search():
    points, target = table(300)
    for steps, name in [
        ([KernelRegressor(n_components=60, loss="epsilon_insensitive")], "kernelregressor__gamma"),
        ([Nystroem(n_components=60), Ridge()], "nystroem__gamma"),
    ]:
        search = GridSearchCV(make_pipeline(StandardScaler(), *steps), {name: [1e-4, 0.3, 50]}, cv=2).fit(
            points, target
        )
        assert search.best_params_ == {name: 0.3}
    search = GridSearchCV(make_pipeline(StandardScaler(), KernelKMeans()), {"kernelkmeans__n_clusters": [2, 9]}, cv=2)
    assert search.fit(points).best_params_ == {"kernelkmeans__n_clusters": 9}


def test_saving_and_loading(tmp_path):
    (points, target), path = table(2000), tmp_path / "model.safetensors"
    frame = pandas.DataFrame(points, columns=list("abcd"))
    for estimator in (
        KernelRegressor(n_components=50),
        KernelKMeans(3, algorithm="nystroem", n_components=50),
        Nystroem(n_components=50),
    ):
        estimator.fit(frame, target).save(path)
        use = "transform" if isinstance(estimator, Nystroem) else "predict"
        np.testing.assert_array_equal(getattr(load(path), use)(frame), getattr(estimator, use)(frame))
        assert path.stat().st_size < 6000
    KernelRegressor(np.dot, n_components=4).fit(points[:9], target[:9]).save(path)
    with pytest.raises(outsize.WeightsError, match="kernel=..."):  # noqa: RUF043
        load(path)
    assert load(path, kernel=np.dot).predict(points[:2]).shape == (2,)
    frozen = Path(__file__).parents[1] / "frozen"
    truth = KernelRidge(kernel="rbf").fit(np.eye(3), [1, 2, 3]).predict(points[:5, :3])
    np.testing.assert_allclose(load(frozen / "kernel-v1.safetensors").predict(points[:5, :3]), truth)
    with pytest.raises(outsize.WeightsError, match="was not saved by"):
        load(shutil.copy(frozen / "weights-v1.safetensors", path))


def test_a_model_whose_kernel_has_parameters_of_its_own_loads(tmp_path):
    (points, target), path = table(30), tmp_path / "model.safetensors"
    (model := KernelRegressor(Matern(2.0)).fit(points, target)).save(path)
    np.testing.assert_array_equal(load(path, kernel=Matern(2.0)).predict(points), model.predict(points))


@pytest.mark.slow
def test_predictions_that_do_not_fit_are_refused(tmp_path):
    code = """
    from outsize.kernel import KernelRegressor
    model = KernelRegressor(memory="+100MiB").fit(np.eye(2), np.ones((2, 500)))
    try:
        answer(error=str(model.predict(np.ones((50_000, 2))).shape))
    except outsize.BudgetError as error:
        answer(error=str(error))
    """
    assert "Holding the predictions" in fresh_process.run(code, tmp_path)["error"]


@pytest.mark.slow
def test_it_stays_inside_a_limit_that_neither_the_rows_nor_the_features_fit(tmp_path):
    np.save(tmp_path / "points.npy", points := np.random.default_rng(0).random((300_000, 100), np.float32))
    np.save(tmp_path / "target.npy", points[:, 0])
    code = """
    from outsize.kernel import KernelRegressor, Nystroem
    points, target = np.load("points.npy", "r"), np.load("target.npy")
    KernelRegressor().fit(np.eye(9), np.ones(9))
    base, options = start_measuring(), {"n_components": 150, "memory": "+100MiB"}
    score = KernelRegressor(alpha=0.01, **options).fit(points, target).score(points, target)
    (features := Nystroem(**options).fit(points)).transform(points, out="features.npy")
    try:
        features.transform(points)
    except outsize.BudgetError as error:
        answer(peak=status("VmHWM") - base, score=score, error=str(error))
    """
    found = fresh_process.run(code, tmp_path)
    assert (found["peak"] < 100 * 2**20, found["score"] > 0.9, "give `out`" in found["error"]) == (True,) * 3, found


@pytest.mark.parametrize(
    ("count", "columns", "alpha"), [(200, 2, 1e-4), (200, 2, 1e-8), (3000, 4, 3e-3), (3000, 4, 0.03)]
)
def test_float32_fits_as_well_as_float64_where_its_rounding_outweighs_alpha(count, columns, alpha):
    rows = np.random.normal(size=(count, columns)).astype("float32")
    target = np.sin(rows[:, 0]) + np.random.normal(0, 0.1, count)
    model = KernelRegressor(alpha=alpha, n_components=min(count, 400), random_state=0)
    single, double = (1 - model.fit(each, target).score(each, target) for each in (rows, rows.astype("float64")))
    assert single == pytest.approx(double, rel=0.01)
