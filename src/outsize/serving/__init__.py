"""Using a trained model: predicting, exporting, comparing and serving."""
