"""Tensor lists, which back tf.TensorArray."""

from typing import Any

import tensorflow as tf

from gradcheck import array, indices
from gradcheck.audit.declare import register_op, traced

raw = tf.raw_ops

ROWS = array((3, 2))


def as_list(x: Any) -> Any:
    return raw.TensorListFromTensor(tensor=x, element_shape=[2])


def stacked(handle: Any, x: Any) -> Any:
    return raw.TensorListStack(input_handle=handle, element_shape=[2], element_dtype=x.dtype)


def push_and_pop(x: Any) -> Any:
    rest, last = raw.TensorListPopBack(input_handle=as_list(x), element_shape=[2], element_dtype=x.dtype)
    return stacked(raw.TensorListPushBack(input_handle=rest, tensor=tf.sin(last)), x)


def set_and_get(x: Any) -> Any:
    first = raw.TensorListGetItem(input_handle=as_list(x), index=0, element_shape=[2], element_dtype=x.dtype)
    return stacked(raw.TensorListSetItem(input_handle=as_list(x), index=2, item=tf.sin(first)), x)


def gathered(x: Any, rows: Any) -> Any:
    return raw.TensorListGather(input_handle=as_list(x), indices=rows, element_shape=[2], element_dtype=x.dtype)


def split(x: Any) -> Any:
    return raw.TensorListSplit(tensor=x, element_shape=[-1, 2], lengths=[1, 2])


def concatenated(x: Any) -> Any:
    return raw.TensorListConcatV2(input_handle=split(x), element_shape=[-1, 2], leading_dims=[], element_dtype=x.dtype).tensor


ORDER: dict[str, Any] = {"indices": [2, 0, 1], "element_shape": [2]}
register_op("list_push_and_pop", push_and_pop, ROWS)
register_op("list_set_and_get", set_and_get, ROWS)
register_op("list_gather", gathered, ROWS, indices("k", below=3))
register_op("list_resize", lambda x: stacked(raw.TensorListResize(input_handle=as_list(x), size=2), x), ROWS)
register_op("list_scatter", lambda x: stacked(raw.TensorListScatter(tensor=x, **ORDER), x), ROWS)
register_op("list_scatter_v2", lambda x: stacked(raw.TensorListScatterV2(tensor=x, num_elements=3, **ORDER), x), ROWS)
register_op(
    "list_scatter_into",
    lambda x, y: stacked(raw.TensorListScatterIntoExistingList(input_handle=as_list(x), tensor=y, indices=[1]), x),
    ROWS,
    array((1, 2)),
)
register_op("list_concat", lambda x: raw.TensorListConcat(input_handle=split(x), element_dtype=x.dtype).tensor, ROWS)
register_op("list_concat_v2", concatenated, ROWS)
register_op("tensor_array", traced(lambda x: tf.TensorArray(x.dtype, 3).unstack(x).write(1, x[0] ** 2).stack()), ROWS)
