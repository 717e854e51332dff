"""Layers whose support is spread over the ranks of torch.distributed."""

from torchkreg.distributed.sharding import is_sharded, shard, unshard, whole_state_dict

__all__ = ["is_sharded", "shard", "unshard", "whole_state_dict"]
