"""The LightningModules that cfl ships."""
