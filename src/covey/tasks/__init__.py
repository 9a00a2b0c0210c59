"""The field's standard tasks, each with its published preprocessing, model, loss and metrics."""

from covey.tasks.celeba import CelebA
from covey.tasks.cifar import Cifar10, Cifar100
from covey.tasks.emnist import Emnist
from covey.tasks.flair import Flair
from covey.tasks.shakespeare import Shakespeare
from covey.tasks.stackoverflow_tag import StackOverflowTag
from covey.tasks.stackoverflow_word import StackOverflowWord
from covey.tasks.task import Task

__all__ = [
    "CelebA",
    "Cifar10",
    "Cifar100",
    "Emnist",
    "Flair",
    "Shakespeare",
    "StackOverflowTag",
    "StackOverflowWord",
    "Task",
]
