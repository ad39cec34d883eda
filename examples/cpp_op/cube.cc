// An op that cubes each entry, and the op for its gradient.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf = tensorflow;

REGISTER_OP("ExampleCube")
    .Attr("T: {float, double}")
    .Input("x: T")
    .Output("y: T")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

REGISTER_OP("ExampleCubeGrad")
    .Attr("T: {float, double}")
    .Input("x: T")
    .Input("dy: T")
    .Output("dx: T")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

template <typename T, bool kGradient>
class Cube : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& input = context->input(0);
    tf::Tensor* output = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, input.shape(), &output));
    const auto x = input.flat<T>();
    if constexpr (kGradient) {
      const tf::Tensor& upstream = context->input(1);
      OP_REQUIRES(context, upstream.shape() == input.shape(),
                  absl::InvalidArgumentError("dy must have the shape of x"));
      output->flat<T>() = x * x * T(3) * upstream.flat<T>();
    } else {
      output->flat<T>() = x * x * x;
    }
  }
};

#define REGISTER(name, T, gradient) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<T>("T"), Cube<T, gradient>)

REGISTER("ExampleCube", float, false);
REGISTER("ExampleCube", double, false);
REGISTER("ExampleCubeGrad", float, true);
REGISTER("ExampleCubeGrad", double, true);
