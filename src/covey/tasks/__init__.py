"""Tasks: the field's standard ones with their published models, and the fine-tuning of pretrained models."""

from covey.tasks.celeba import CelebA
from covey.tasks.cifar import Cifar10, Cifar100
from covey.tasks.emnist import Emnist
from covey.tasks.flair import Flair
from covey.tasks.pretrained.causal import CausalLM
from covey.tasks.pretrained.classification import ImageClassification, TextClassification
from covey.tasks.shakespeare import Shakespeare
from covey.tasks.stackoverflow_tag import StackOverflowTag
from covey.tasks.stackoverflow_word import StackOverflowWord
from covey.tasks.task import Task

__all__ = [
    "CausalLM",
    "CelebA",
    "Cifar10",
    "Cifar100",
    "Emnist",
    "Flair",
    "ImageClassification",
    "Shakespeare",
    "StackOverflowTag",
    "StackOverflowWord",
    "Task",
    "TextClassification",
]
