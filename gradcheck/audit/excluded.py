"""Why the audit does not run some registered gradients. This must not import TensorFlow."""

_REASONS = {
    "TPU only": "AllToAll CollectivePermute CrossReplicaSum TPUEmbeddingActivations",
    "GPU only": """
        CTCLossV2 CudnnRNN CudnnRNNV2 CudnnRNNV3 NcclAllReduce NcclBroadcast NcclReduce
        SparseMatrixAdd SparseMatrixMul SparseMatrixSoftmax
    """,
    "needs a DTensor mesh": "CopyToMesh CopyToMeshGrad Relayout RelayoutLike",
    "only meaningful inside the XLA compiler or its partitioner": """
        XlaClusterOutput XlaEinsum XlaSharding XlaSpmdFullToShardShape XlaSpmdShardToFullShape
    """,
    "version 1 control flow, which tf.function does not build": """
        Enter Exit LoopCond Merge NextIteration Switch
    """,
    "takes a version 1 reference variable": """
        DebugGradientRefIdentity RefEnter RefExit RefIdentity RefMerge RefNextIteration RefSwitch
    """,
    "removed: TensorFlow refuses it in current graph versions": """
        BatchNormWithGlobalNormalization QuantizeAndDequantize TopK
        TensorArrayConcat TensorArrayGather TensorArrayRead TensorArrayScatter TensorArraySplit
        TensorArrayWrite TensorArrayConcatV2 TensorArrayGatherV2 TensorArrayReadV2
        TensorArrayScatterV2 TensorArraySplitV2 TensorArrayWriteV2
    """,
    "a version 1 tensor array: tf.TensorArray now uses tensor lists, which are checked": """
        TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayReadV3 TensorArrayScatterV3
        TensorArraySplitV3 TensorArrayWriteV3
    """,
    "a hook of the version 1 debugger, which must be attached": "DebugGradientIdentity",
    "its output is an integer, so no gradient ever reaches it": "ArgMax ArgMin",
    "its gradient function raises on purpose": "PreventGradient SparseDenseCwiseAdd",
    "its gradient function cannot be called: see the known faults": """
        QuantizeAndDequantizeV4Grad SparseSparseMaximum SparseSparseMinimum
    """,
    "draws from a global random stream, which cannot be replayed": "RandomGamma",
    "has no public form; eager execution uses it to place constants": "_EagerConst",
    "has no public form; tf.data uses it for extension types": """
        CompositeTensorVariantFromComponents CompositeTensorVariantToComponents
    """,
}

EXCLUDED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
