#include "kernels/cuda/module.h"
#include "lib/module.h"

oq_status oq_cuda_load(const oq_cuda_module **module, oq_error *err) {
    static const oq_module cuda = {.file = "omniq-cuda.so",
                                   .symbol = OQ_CUDA_MODULE_SYMBOL,
                                   .variable = "OMNIQ_CUDA_MODULE",
                                   .build_folder = "kernels/cuda",
                                   .name = "CUDA back end",
                                   .advice = "build omniq with nvcc on the PATH"};
    const void *address;
    OQ_TRY(oq_load_module(&cuda, &address, err));
    const oq_cuda_module *entry = address;
    if (entry->abi_version != OQ_CUDA_ABI_VERSION || entry->backend_size != sizeof(oq_backend) ||
        entry->device_size != sizeof(oq_device))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s is not the CUDA back end of this version of omniq; rebuild it",
                       cuda.file);
    *module = entry;
    return OQ_OK;
}
