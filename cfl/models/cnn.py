"""The documented address of `cfl.tasks.cnn.CNN`."""

from cfl.tasks.cnn import CNN as CNN
