#include "kernels/cpu/vector/simd.h"

void FOR_THIS_ISA(oq_cpu_install)(oq_backend *ops) {
    FOR_THIS_ISA(oq_cpu_install_fake_quant)(ops);
    FOR_THIS_ISA(oq_cpu_install_linear)(ops);
    FOR_THIS_ISA(oq_cpu_install_norm)(ops);
    FOR_THIS_ISA(oq_cpu_install_attention)(ops);
    FOR_THIS_ISA(oq_cpu_install_decode)(ops);
    FOR_THIS_ISA(oq_cpu_install_convolution)(ops);
    FOR_THIS_ISA(oq_cpu_install_delta_rule)(ops);
    FOR_THIS_ISA(oq_cpu_install_elementwise)(ops);
    FOR_THIS_ISA(oq_cpu_install_training)(ops);
    FOR_THIS_ISA(oq_cpu_install_score)(ops);
    FOR_THIS_ISA(oq_cpu_install_second_order)(ops);
    FOR_THIS_ISA(oq_cpu_install_quantize_tokens)(ops);
    FOR_THIS_ISA(oq_cpu_install_experts)(ops);
}
