"""A gRPC rollout server for reinforcement learning. Run `python -m rollout_grpc.serve`."""
