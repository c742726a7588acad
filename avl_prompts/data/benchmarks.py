"""Split a dataset into an Avalanche benchmark, by class or by domain."""

from collections.abc import Callable
from typing import Any

from avalanche.benchmarks import dataset_benchmark, nc_benchmark

from avl_prompts.checks import check_counts
from avl_prompts.data.catalogue import ClassOrder, shuffled, unsupported_data_hint
from avl_prompts.data.images import ImageData


def split_benchmark(
    data: ImageData,
    tasks: int,
    *,
    first_task_classes: int | None = None,
    shots: int | None = None,
    task_labels: bool = False,
    class_order: ClassOrder | None = None,
    class_order_seed: int | None = None,
    transform: Callable[[Any], Any] | None = None,
) -> Any:
    """Split the classes into tasks, as an Avalanche `nc_benchmark`.

    Labels are not renumbered, so `data.class_names` still names them.

    Args:
        data: The images, from `load_images`.
        tasks: The number of tasks. If the classes do not divide evenly, the first tasks get one
            more class each.
        first_task_classes: The number of classes in the first task. The other tasks share the rest.
        shots: Tasks after the first keep only this many training images of each class.
        task_labels: Give each task its own task label, which `scenario="task"` needs.
        class_order: "numpy" shuffles the classes with NumPy's generator, as is usual in the field,
            with the seed 1993 unless one is given. A list gives all the labels in their order.
        class_order_seed: The seed that shuffles the classes, which are otherwise in label order.
        transform: A function that is applied to every uint8 image. This library's strategies need
            none, and Avalanche's own need one such as `TimmTransform`.

    Returns:
        A benchmark with a `train_stream` and a `test_stream`.
    """
    _check_arguments(data, shots)
    order = shuffled(sorted(set(data.train.targets)), class_order_seed, class_order)
    sizes, train = task_sizes(len(order), tasks, first_task_classes), data.train
    if shots is not None:
        if tasks == 1:
            raise ValueError("shots is for the tasks after the first, and there is only one task")
        train = train.shots(shots, set(order[sizes[0] :]))
    benchmark = split_classes(train, data.test, order, sizes, task_labels, transform)
    benchmark.images, benchmark.shots = data, shots
    return benchmark


def domain_benchmark(
    data: ImageData,
    *,
    shots: int | None = None,
    class_order: ClassOrder | None = None,
    class_order_seed: int | None = None,
    transform: Callable[[Any], Any] | None = None,
) -> Any:
    """A domain-incremental benchmark, with one training and one test experience for each domain.

    Args:
        data: The images, from `load_images(folder, domains=True)`.
        shots: Domains after the first keep only this many training images of each class.
        class_order: As for `split_benchmark`, but it shuffles the domains.
        class_order_seed: The seed that shuffles the domains.
        transform: As for `split_benchmark`.

    Returns:
        A benchmark with a `train_stream`, a `test_stream`, and `domain_names` in their order.
    """
    _check_arguments(data, shots)
    if not data.domain_names:
        raise ValueError("These images have no domains. Use load_images(folder, domains=True).")
    names = shuffled(data.domain_names, class_order_seed, class_order)
    train, test = ([part.of_domain(name) for name in names] for part in (data.train, data.test))
    if empty := [name for name, images in zip(names, train, strict=True) if not images]:
        raise ValueError(f"The domain {empty[0]} has no images of the classes in use")
    if shots is not None:
        train[1:] = [images.shots(shots, set(images.targets)) for images in train[1:]]
    benchmark = dataset_benchmark(train, test, train_transform=transform, eval_transform=transform)
    benchmark.domain_names, benchmark.images, benchmark.shots = names, data, shots
    return benchmark


def _check_arguments(data: Any, shots: int | None) -> None:
    if not isinstance(data, ImageData):
        raise TypeError(f"The data must come from load_images. {unsupported_data_hint(data)}")
    check_counts(shots=shots)


def task_sizes(classes: int, tasks: int, first_task_classes: int | None = None) -> list[int]:
    """The number of classes in each task."""
    check_counts(tasks=tasks, first_task_classes=first_task_classes)
    if first_task_classes is None:
        if tasks > classes:
            raise ValueError(f"Cannot split {classes} classes into {tasks} tasks")
        size, extra = divmod(classes, tasks)
        return [size + (task < extra) for task in range(tasks)]
    if tasks == 1:
        raise ValueError("first_task_classes needs two or more tasks, as tasks counts the first")
    if (rest := classes - first_task_classes) < tasks - 1:
        raise ValueError(
            f"A first task of {first_task_classes} classes leaves {max(rest, 0)} of the {classes}, "
            f"too few for {tasks - 1} more task(s)"
        )
    return [first_task_classes, *task_sizes(rest, tasks - 1)]


def whole_training_set(train: Any, test: Any) -> tuple[Any, list[int]]:
    """The training set as Avalanche wraps it, and its sorted labels, which cover the test's."""
    whole, tested = (nc_benchmark(d, d, 1, task_labels=False, shuffle=False) for d in (train, test))
    if unknown := sorted(set(tested.classes_order) - set(whole.classes_order)):
        raise ValueError(f"The test set has classes that training lacks: {unknown}")
    return whole.train_stream[0].dataset, sorted(whole.classes_order)


def split_classes(
    train: Any,
    test: Any,
    order: list[int],
    sizes: list[int],
    task_labels: bool,
    transform: Any = None,
) -> Any:
    return nc_benchmark(
        train,
        test,
        len(sizes),
        task_labels=task_labels,
        train_transform=transform,
        eval_transform=transform,
        fixed_class_order=order,
        per_exp_classes=dict(enumerate(sizes)),
    )
