"""The LightningModules: how rows become a batch, the loss, and how a model is saved."""
