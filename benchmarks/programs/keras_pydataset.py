"""Keras's `fit` on a `PyDataset` with worker processes."""

import keras
import numpy as np


class Volumes(keras.utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2, use_multiprocessing=True, max_queue_size=4)
        self.scans = [np.random.default_rng(n).random((2, 96, 96, 96, 1), "float32") for n in range(8)]

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, index):
        return (self.scans[index] - 0.5) * 2, np.array([index % 2, 1], "float32")


keras.utils.set_random_seed(0)
layers = [keras.Input((96, 96, 96, 1))]
for width in (32, 32, 64):
    layers += [keras.layers.Conv3D(width, 3, activation="relu"), keras.layers.BatchNormalization()]
    layers += [keras.layers.MaxPool3D()]
model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling3D(), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(0.01), "binary_crossentropy")
log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: print("loss", logs["loss"]))
model.fit(Volumes(), shuffle=False, verbose=0, callbacks=[log])
