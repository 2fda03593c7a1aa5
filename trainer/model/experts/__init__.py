"""The routed experts of a mixture of experts, whose weights transformers stacks into three dimensions."""
