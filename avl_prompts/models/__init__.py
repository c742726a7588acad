"""The prompt methods as plain `nn.Module`s."""
