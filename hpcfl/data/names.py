"""The named data sets. A name always means the set, even beside a folder of that name."""

NAMED_SETS = (
    *("digits", "digits-m", "mnist", "mnist-m", "fashion-mnist"),
    *("cifar10", "cifar100", "svhn", "usps"),
)
