"""The fields of ONNX's messages that nnkiln reads, by their numbers."""

# fmt: off
MODEL = {
    "ir_version": 1, "doc_string": 6, "graph": 7, "opset_import": 8, "metadata_props": 14,
    "functions": 25, "producer_name": 2, "domain": 4, "model_version": 5,
}
OPSET = {"domain": 1, "version": 2}
ENTRY = {"key": 1, "value": 2}
GRAPH = {
    "node": 1, "name": 2, "initializer": 5, "input": 11, "output": 12, "sparse_initializer": 15,
    "doc_string": 10,
}
FUNCTION = {
    "name": 1, "input": 4, "output": 5, "node": 7, "opset_import": 9, "domain": 10,
    "attribute_proto": 11, "overload": 13,
}
NODE = {"input": 1, "output": 2, "op_type": 4, "attribute": 5, "domain": 7, "overload": 8}
ATTRIBUTE = {
    "name": 1, "f": 2, "i": 3, "s": 4, "t": 5, "g": 6, "floats": 7, "ints": 8, "strings": 9,
    "type": 20, "ref_attr_name": 21, "sparse_tensor": 22,
}
# The field that holds an attribute's value, by the attribute's type.
ATTRIBUTE_FIELDS = {
    1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings",
    11: "sparse_tensor",
}
VALUE_INFO = {"name": 1, "type": 2}
TYPE = {"tensor_type": 1}
TENSOR_TYPE = {"elem_type": 1, "shape": 2}
SHAPE = {"dim": 1}
DIMENSION = {"dim_value": 1, "dim_param": 2}
TENSOR = {
    "dims": 1, "data_type": 2, "float_data": 4, "int32_data": 5, "int64_data": 7, "name": 8,
    "raw_data": 9, "double_data": 10, "uint64_data": 11, "external_data": 13, "data_location": 14,
}
SPARSE_TENSOR = {"values": 1, "indices": 2, "dims": 3}

ELEMENT_TYPES = dict(enumerate((
    "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16",
    "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn",
    "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn",
), start=1))
# fmt: on
