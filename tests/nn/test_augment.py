import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outsize import Augment, Loader

SIZES = st.sampled_from([(21, 34), (15, 18, 23)])


def places(size, count=6):
    """Each point holds its own offset from the middle, so the result tells where it came from."""
    grid = torch.stack(torch.meshgrid(*(torch.arange(n) - (n - 1) / 2 for n in size), indexing="ij"))
    return grid.expand(count, *grid.shape).double()


def motions(augment, size):
    """The matrix and the offset of each sample, fitted on the points near the middle."""
    given, near = places(size), (..., *(slice(n // 2 - 1, n // 2 + 2) for n in size))
    points = torch.cat([given, torch.ones_like(given[:, :1])], 1)[near].flatten(2).mT
    fitted = torch.linalg.lstsq(points, augment(given)[near].flatten(2).mT).solution
    return fitted[:, :-1], fitted[:, -1]


@given(SIZES)
def test_each_option_moves_as_far_as_it_says_and_nothing_shears(size):
    identity = torch.eye(len(size)).double().expand(6, -1, -1)
    turns, offsets = motions(Augment(rotate=20), size)
    torch.testing.assert_close((turns @ turns.mT, offsets), (identity, torch.zeros_like(offsets)))
    assert 0.01 < (turns - identity).abs().max() < 0.5
    zooms, _ = motions(Augment(scale=(1.5, 2)), size)
    torch.testing.assert_close(zooms, identity * zooms[:, :1, :1])
    assert 1.5 <= (1 / zooms[:, 0, 0]).min() < (1 / zooms[:, 0, 0]).max() <= 2
    assert 0.02 < (motions(Augment(shift=0.1), size)[1] / torch.tensor(size)).abs().max() <= 0.1


@given(SIZES)
def test_flips_and_crops_only_move_whole_points(size):
    given, augment = places(size, 30), Augment(flip=True, crop=8)
    moved = augment(given)
    steps = [moved[:, axis].diff(dim=axis + 1).round(decimals=6).unique().tolist() for axis in range(len(size))]
    assert steps == [[1]] * (len(size) - 1) + [[-1, 1]]
    assert set(moved[:, 0].round(decimals=6).unique().tolist()) <= set(given[:, 0].unique().tolist())
    torch.testing.assert_close(
        augment.eval()(given), given[(..., *(slice((n - 8) // 2, (n - 8) // 2 + 8) for n in size))]
    )


@given(SIZES, st.booleans())
def test_masks_move_alike_keep_their_numbers_and_keep_their_padding(size, channels_last):
    mask = (places(size).prod(1) > 0) * 7
    image = mask.unsqueeze(-1 if channels_last else 1).float()
    mask[0, -4:] = -100
    augment = Augment(rotate=30, shift=0.1, scale=0.2, flip=[0], channels_last=channels_last)
    moved = augment({"input": image, "target": mask, "name": "kept"})
    assert (moved["name"], moved["target"].unique().tolist()) == ("kept", [-100, 0, 7])
    assert torch.equal(moved["target"] == -100, mask == -100)
    assert ((moved["input"].squeeze() > 3.5) == (moved["target"] == 7))[1:].float().mean() > 0.95
    assert (moved["target"] != mask).float().mean() > 0.1


@pytest.mark.parametrize("crop", [None, 6])
def test_a_mask_that_is_ignored_everywhere_stays_so(crop):
    mask = torch.tensor([-100, 1]).view(2, 1, 1).expand(2, 8, 8)
    image, moved = Augment(rotate=40, crop=crop)([torch.ones(2, 1, 8, 8), mask])
    assert (image.shape[2:], moved[0].unique().tolist(), int(moved[1].max())) == (moved.shape[1:], [-100], 1)


def test_a_loader_seeds_it_and_class_labels_stay():
    def epochs(**options):
        loader = Loader((torch.ones(4, 1, 8, 8), torch.arange(4)), 2, batch_transform=Augment(rotate=40), **options)
        return [[(x.tolist(), y.tolist()) for x, y in loader] for _ in range(2)]

    first, second = epochs()
    assert [first, second] == epochs(num_workers=2) != epochs(seed=1)
    assert first != second
    assert first[1][1] == [2, 3]
    with pytest.raises(ValueError, match="2 or 3 spatial"):
        Augment()(torch.ones(2, 8, 8))


@given(SIZES)
def test_points_and_other_masks_move_with_the_image(size):
    image = places(size)
    points = (torch.tensor(size).flip(0) / 2 + 2).double().expand(6, 1, -1)
    augment = Augment(rotate=30, shift=0.1, scale=0.2, flip=[0], crop=[n - 2 for n in size], targets="points")
    moved = Augment(rotate=30, flip=True)({"input": image, "other": image[:, 0] > 0})
    is_clear = moved["input"][:, 0].abs() > 1  # Of the edge between the two halves.
    assert (moved["other"] == (moved["input"][:, 0] > 0))[is_clear].float().mean() > 0.95
    image, points = augment([image, points])
    grid = (2 * points / torch.tensor(augment.crop).flip(0) - 1).view(6, *[1] * len(size), -1)
    found = torch.nn.functional.grid_sample(image, grid, align_corners=False)
    torch.testing.assert_close(found, torch.full_like(found, 2))


def test_boxes_stay_around_their_object():
    image = torch.zeros(8, 1, 40, 60)
    image[..., 15:22, 20:34] = 1
    boxes = torch.tensor([[20, 15, 34, 22], [0, 0, 0, 0]]).expand(8, -1, -1)
    image, boxes = Augment(shift=0.1, scale=0.3, flip=[0, 1], crop=(36, 50), targets="boxes")([image, boxes])
    for own, (box, filler) in zip(image[:, 0], boxes, strict=True):
        inside = (own > 0.5).nonzero().flip(1)
        assert (torch.cat([inside.amin(0), inside.amax(0) + 1]) - box).abs().max() <= 1
        assert not filler.any()


def test_a_target_that_may_tell_a_place_is_refused_until_it_is_named():
    image, boxes = torch.ones(2, 1, 8, 8), torch.tensor([[1.0, 2, 5, 6]] * 2)
    for target in (boxes, boxes[:, None], boxes.long(), [{"boxes": boxes}] * 2, torch.ones(2, 4, 4)):
        with pytest.raises(ValueError, match="may be boxes"):
            Augment(flip=True)([image, target])
        assert Augment(flip=True, targets="labels")([image, target])[1] is target
    with pytest.raises(ValueError, match="'keypoints'"):
        Augment(flip=True)({"input": image, "keypoints": boxes})
    for labels in (torch.eye(4)[:2], torch.full((2, 4), 0.25), torch.rand(2, 1), torch.randint(9, (2, 20))):
        assert Augment(flip=True)([image, labels])[1] is labels


def test_a_scan_with_long_voxels_is_rotated_in_millimetres():
    spacing = torch.tensor([0.7, 0.7, 5]).double()
    affine = torch.diag(torch.cat([spacing, spacing.new_ones(1)])).expand(6, 4, 4)
    matrices, _ = motions(lambda given: Augment(rotate=30)({"input": given, "affine": affine})["input"], (41, 41, 15))
    turns = matrices / spacing[:, None] * spacing
    torch.testing.assert_close(turns @ turns.mT, torch.eye(3).double().expand(6, 3, 3))
    assert turns[:, 0, 2].abs().max() > 0.1
