"""All that each prompt method computes, as a plain `nn.Module` that needs no Avalanche."""
