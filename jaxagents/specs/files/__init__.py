"""Specs as protobuf messages, and as the pbtxt files that TF-Agents writes."""
