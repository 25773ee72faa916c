"""Messages to and from bytes."""

from google.protobuf.message import Message

from recaffe.proto.files import M, parse_binary

__all__ = ["deserialize_protobuf_struct", "serialize_protobuf_struct"]


def serialize_protobuf_struct(protobuf_struct: Message) -> bytes:
    return protobuf_struct.SerializeToString()


def deserialize_protobuf_struct(serialized_protobuf: bytes, struct_type: type[M]) -> M:
    return parse_binary(struct_type, bytes(serialized_protobuf), "the serialized message")
