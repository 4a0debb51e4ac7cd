//! cuDNN's part: the graph API. Numbers are those of `cudnn_graph.h`.

mod descriptor;
mod evaluate;

use std::collections::HashMap;
use std::ffi::{c_char, c_int};

use self::descriptor::{ADDRESSES, INTEGERS};
pub use self::descriptor::{Attribute, DESCRIPTORS, Descriptor, HANDLE, size_of_type};
use self::evaluate::{
    CONVOLUTION, Evaluation, IDENTITY, INPUT_GRADIENT, POINTWISE, PRODUCT, WEIGHT_GRADIENT,
};
use crate::cuda::calls::{self, Call};
use crate::cuda::quirks::Quirk;
use crate::cuda::recording;
use crate::cuda::values::{Type, as_on_a_gpu, use_workspace};

const BAD_PARAM: c_int = 2000;
const NOT_SUPPORTED: c_int = 3000;
const COMPILATION_FAILED: c_int = 4001;
const EXECUTION_FAILED: c_int = 5000;

/// Kinds of descriptor.
const ENGINE: c_int = 2;
const CONFIG: c_int = 3;
const HEURISTIC: c_int = 4;
const PLAN: c_int = 5;
const GRAPH: c_int = 15;
const PACK: c_int = 16;

/// Attributes.
const HEURISTIC_GRAPH: c_int = 201;
const HEURISTIC_RESULTS: c_int = 202;
const CONFIG_ENGINE: c_int = 300;
const PLAN_CONFIG: c_int = 401;
const PLAN_WORKSPACE: c_int = 402;
const OPERATIONS: c_int = 801;
const PACK_IDS: c_int = 1000;
const PACK_ADDRESSES: c_int = 1001;
const PACK_WORKSPACE: c_int = 1003;
const ENGINE_GRAPH: c_int = 1300;
const ENGINE_INDEX: c_int = 1301;
const ENGINE_NOTES: c_int = 1303;

const WORKSPACE: usize = 1024;

/// The engines that it suggests, in order, each with its numerical notes. Only the last one serves.
const ENGINES: [(Engine, &[u64]); 6] = [
    (Engine::Unsuitable, &[0, 1]),
    (Engine::Unsuitable, &[2]),
    (Engine::Unsuitable, &[4]),
    (Engine::FailsToBuild, &[0]),
    (Engine::FailsToRun, &[]),
    (Engine::Works, &[0]),
];

#[derive(Clone, Copy, PartialEq)]
enum Engine {
    Unsuitable,
    FailsToBuild,
    FailsToRun,
    Works,
}

fn engine_of(plan: &Descriptor) -> (Engine, &[Descriptor]) {
    let engine = plan.part(PLAN_CONFIG).part(CONFIG_ENGINE);
    (ENGINES[engine.number(ENGINE_INDEX)].0, engine.part(ENGINE_GRAPH).parts(OPERATIONS))
}

/// The real library has no attention in f32, or for heads that are strided or not whole vectors.
fn has_kernels(operations: &[Descriptor]) -> bool {
    let products = operations.iter().filter(|operation| operation.kind == PRODUCT);
    let mut heads = products
        .flat_map(|product| [1520, 1521].map(|name| product.tensor(name)))
        .filter(|factor| !factor.is_virtual);
    let quirk = Quirk::of(operations[0].tensors().next().expect("an operation has a tensor").of);
    !quirk.is("no-kernel")
        && heads.all(|factor| {
            factor.of != Type::F32
                && (2..4).any(|axis| factor.strides[axis] == 1 && factor.shape[axis] % 8 == 0)
        })
}

/// It works out the attributes that can be read.
fn finalize(own: &mut Descriptor) -> c_int {
    let plain = |of, values: &[u64]| Attribute::Plain { of, values: values.into() };
    match own.kind {
        GRAPH => calls::keep(|| Call::Graph(own.clone())),
        PACK => calls::keep(|| {
            let made_up = |name| (name, plain(ADDRESSES, &vec![1 << 32; own.bits(name).len()]));
            let mut pack = own.clone();
            pack.attributes.extend([PACK_ADDRESSES, PACK_WORKSPACE].map(made_up));
            Call::Pack(pack)
        }),
        HEURISTIC => {
            let graph = own.part(HEURISTIC_GRAPH);
            let config = |(index, (_, notes)): (usize, &(Engine, &[u64]))| {
                let attributes = [
                    (ENGINE_GRAPH, Attribute::Parts(vec![graph.clone()])),
                    (ENGINE_INDEX, plain(INTEGERS, &[index as u64])),
                    (ENGINE_NOTES, plain(11, notes)),
                ];
                Descriptor::new(
                    CONFIG,
                    [(CONFIG_ENGINE, Attribute::Parts(vec![Descriptor::new(ENGINE, attributes)]))],
                )
            };
            let engines = if has_kernels(graph.parts(OPERATIONS)) { &ENGINES[..] } else { &[] };
            let results = engines.iter().enumerate().map(config).collect();
            own.attributes.insert(HEURISTIC_RESULTS, Attribute::Parts(results));
        }
        PLAN if engine_of(own).0 == Engine::FailsToBuild => return COMPILATION_FAILED,
        PLAN => drop(own.attributes.insert(PLAN_WORKSPACE, plain(INTEGERS, &[WORKSPACE as u64]))),
        _ => {}
    }
    own.is_final = true;
    0
}

/// For the recorder's log.
fn name(operations: &[Descriptor]) -> &'static str {
    let products = operations.iter().filter(|operation| operation.kind == PRODUCT).count();
    let has_atomics =
        |operation: &Descriptor| operation.kind == POINTWISE && operation.part(750).number(0) == IDENTITY;
    match operations[0].kind {
        CONVOLUTION => "convolution",
        INPUT_GRADIENT => "convolution_input_gradient",
        WEIGHT_GRADIENT => "convolution_weight_gradient",
        _ if products == 2 => "attention",
        _ if operations.iter().any(has_atomics) => "attention_backward",
        _ => "attention_deterministic_backward",
    }
}

fn execute(plan: &Descriptor, pack: &Descriptor) -> c_int {
    let (engine, operations) = engine_of(plan);
    assert!(engine != Engine::Unsuitable, "an engine was chosen in spite of its numerical notes");
    if engine == Engine::FailsToRun {
        return EXECUTION_FAILED;
    }
    let pairs = pack.bits(PACK_IDS).iter().zip(pack.bits(PACK_ADDRESSES));
    let addresses: HashMap<_, _> = pairs.map(|(id, address)| (*id as usize, *address as usize)).collect();
    let mut stored = operations.iter().flat_map(Descriptor::tensors).filter(|tensor| !tensor.is_virtual);
    let is_given = stored.all(|tensor| {
        let alignment = if tensor.is_on_the_host { tensor.of.size() } else { tensor.alignment };
        addresses.get(&tensor.id).is_some_and(|address| *address != 0 && address.is_multiple_of(alignment))
    });
    let workspace = pack.number(PACK_WORKSPACE);
    if !is_given || workspace == 0 || as_on_a_gpu(workspace) != 0 {
        return BAD_PARAM;
    }
    if recording::is_on() {
        recording::note(format_args!("library cudnn_{}", name(operations)));
        return 0;
    }
    use_workspace(workspace, WORKSPACE);
    let mut evaluation = Evaluation { addresses, known: HashMap::new() };
    operations.iter().for_each(|operation| evaluation.run(operation));
    0
}

crate::cuda::exports! {
    fn cudnnGetVersion() -> usize { 91_900 }
    fn cudnnGetErrorString(_: c_int) -> *const c_char { c"the double refused the call".as_ptr() }
    fn cudnnCreate(handle: &mut usize) { *handle = 1; }
    fn cudnnSetStream(_: usize, _: usize) {}

    fn cudnnBackendCreateDescriptor(kind: c_int, place: &mut *mut Descriptor) {
        *place = Box::into_raw(Box::new(Descriptor { is_final: false, ..Descriptor::new(kind, []) }));
    }
    fn cudnnBackendDestroyDescriptor(_: Box<Descriptor>) {}
    fn cudnnBackendFinalize(own: &mut Descriptor) -> c_int { finalize(own) }

    fn cudnnBackendSetAttribute(own: &mut Descriptor, name: c_int, of: c_int, count: i64, values: *const u8) -> c_int {
        // SAFETY: the caller vouches for `count` values of that type.
        let bytes = unsafe { std::slice::from_raw_parts(values, count as usize * size_of_type(of)) };
        let bits = |value: &[u8]| value.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        let values = bytes.chunks(size_of_type(of)).map(bits);
        let attribute = match of {
            // SAFETY: such values are descriptors.
            DESCRIPTORS => Attribute::Parts(values.map(|part| unsafe { &*(part as *const Descriptor) }.clone()).collect()),
            _ => Attribute::Plain { of, values: values.collect() },
        };
        if own.is_final || matches!(&attribute, Attribute::Parts(parts) if parts.iter().any(|part| !part.is_final)) {
            return BAD_PARAM;
        }
        own.attributes.insert(name, attribute);
        0
    }

    fn cudnnBackendGetAttribute(own: &Descriptor, name: c_int, of: c_int, room: i64, count: &mut i64, place: *mut u8) -> c_int {
        let size = size_of_type(of);
        let attribute = if own.is_final { own.attributes.get(&name) } else { None };
        match attribute {
            Some(Attribute::Parts(parts)) if of == DESCRIPTORS => {
                *count = room.min(parts.len() as i64);
                for (index, part) in parts[..*count as usize].iter().enumerate() {
                    // SAFETY: the caller has created `room` descriptors to be filled in.
                    let empty = unsafe { &mut **place.cast::<*mut Descriptor>().add(index) };
                    assert_eq!(empty.kind, part.kind);
                    *empty = part.clone();
                }
            }
            Some(Attribute::Plain { of: kept, values }) if of == *kept => {
                *count = room.min(values.len() as i64);
                for (index, value) in values[..*count as usize].iter().enumerate() {
                    // SAFETY: the caller vouches for room for that many values.
                    unsafe { place.add(index * size).copy_from(value.to_le_bytes().as_ptr(), size) };
                }
            }
            Some(_) => return BAD_PARAM,
            None => return NOT_SUPPORTED,
        }
        0
    }

    fn cudnnBackendExecute(_: usize, plan: &Descriptor, pack: &Descriptor) -> c_int {
        if plan.is_final && pack.is_final { execute(plan, pack) } else { BAD_PARAM }
    }
}
