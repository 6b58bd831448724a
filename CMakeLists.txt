# The CPU kernels and the Python binding. CUDA kernels are compiled at run time, and nothing here needs torch.
cmake_minimum_required(VERSION 3.18)
project(c2dropout LANGUAGES CXX)

option(C2DROPOUT_RUNNER "Build the tests' stand-alone kernel runner instead of the Python module" OFF)
option(C2DROPOUT_SANITIZE "Build with AddressSanitizer and UBSan, for tests/sanitize_cpu.sh" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(cpu ${PROJECT_SOURCE_DIR}/c2dropout/kernels/backends/cpu)
set(dropout_sources ${cpu}/dropout/kernel.cc ${cpu}/dropout/strided.cc ${cpu}/dropout/fused.cc ${cpu}/dropout/norm.cc)
set(layer_sources ${cpu}/layers/layers.cc ${cpu}/layers/product.cc)
set(attention_sources ${cpu}/attention/attention.cc)

if(C2DROPOUT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  # Forced inlining copies every check into every unrolled loop, which takes many times as long to compile.
  add_compile_definitions(_GLIBCXX_ASSERTIONS always_inline=)
  add_link_options(${sanitizers})
endif()

add_library(kernels STATIC ${cpu}/dispatch.cc)
target_include_directories(kernels PUBLIC ${cpu})
target_compile_options(kernels PRIVATE -Wall -Wextra)
# No OpenMP runtime is linked: dispatch.cc looks up the one that torch has loaded.
target_link_libraries(kernels PUBLIC ${CMAKE_DL_LIBS})

# One copy of the kernels, with the shims and the compiler flags of one instruction set.
function(add_instruction_set name)
  add_library(kernel_${name} OBJECT ${dropout_sources} ${layer_sources} ${attention_sources})
  target_compile_definitions(kernel_${name} PRIVATE C2D_SHIMS="../simd/shims_${name}.h" C2D_ISA=${name})
  target_compile_options(kernel_${name} PRIVATE -Wall -Wextra -Wno-ignored-attributes -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernel_${name}>)
endfunction()

# Only masks and dropout's results must have the same bits on every instruction set.
set_source_files_properties(${layer_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mf16c -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

if(C2DROPOUT_RUNNER)
  add_executable(runner tests/kernels/backends/runner.cc)
  # It has no torch to bring a runtime.
  find_package(OpenMP REQUIRED)
  target_link_libraries(runner PRIVATE kernels -Wl,--no-as-needed OpenMP::OpenMP_CXX)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  set(binding ${PROJECT_SOURCE_DIR}/c2dropout/kernels/binding)
  nanobind_add_module(_native NB_DOMAIN c2dropout NOMINSIZE ${binding}/module.cc ${binding}/plans.cc ${binding}/eager.cc
                      ${binding}/steps.cc)
  target_link_libraries(_native PRIVATE kernels)
endif()
