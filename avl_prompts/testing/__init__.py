"""Tests that any method should pass, to run on your own with pytest."""

import pytest

pytest.register_assert_rewrite("avl_prompts.testing.contract")

from avl_prompts.testing.contract import MethodContract  # noqa: E402

__all__ = ["MethodContract"]
