//! Chooses cuDNN's kernels for a graph, and runs them.
//!
//! The first suitable engine that cuDNN suggests is taken untimed, so that equal problems always round alike. If it
//! fails to build, or fails in its first run, the next one takes its place.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use burn::tensor::DType;
use burn_ddp_kernels::cube::stream::{self, Reached, on_device_thread};
use burn_ddp_kernels::cube::{CubeTensor, allocate};

use super::descriptor::{Descriptor, Descriptors, Value, describe};
use super::ffi::*;
use super::graph::{Graph, Places};
use super::{Cudnn, Failure};

/// An engine may ask for this many bytes, or for twice those of the operands.
const MOST_WORKSPACE: usize = 1 << 30;
const MOST_SUGGESTIONS: usize = 64;
/// Such engines round f32 to half precision, sum in half precision, or do not repeat their bits.
const UNSUITABLE: [c_int; 3] = [
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
];

pub(crate) struct Plan {
    library: &'static Cudnn,
    places: Places,
    /// The engine that has run without an error.
    proven: OnceLock<Engine>,
    search: Mutex<Search>,
    /// Held during a call that runs an engine, since two threads may not share one.
    running: Mutex<()>,
}

/// An execution plan, in cuDNN's words.
#[derive(Clone, Copy)]
struct Engine {
    descriptor: Descriptor,
    workspace: usize,
}

/// The engines that have yet to be tried.
struct Search {
    descriptors: Descriptors,
    graph: Descriptor,
    most_workspace: usize,
    /// The heuristics that have not been asked.
    modes: VecDeque<c_int>,
    suggestions: VecDeque<Descriptor>,
    /// It has been built, and has not run.
    candidate: Option<Engine>,
}

impl Search {
    /// Builds the next candidate, if there is one. It must run on the device's thread.
    fn advance(&mut self) -> Result<(), Failure> {
        self.candidate = None;
        while self.candidate.is_none() {
            if let Some(suggestion) = self.suggestions.pop_front() {
                // An engine that is suggested can still fail to compile.
                self.candidate = self.build(suggestion).unwrap_or(None);
            } else if let Some(mode) = self.modes.pop_front() {
                self.suggestions = unless_unsupported(self.suggest(mode))?.unwrap_or_default().into();
            } else {
                break;
            }
        }
        Ok(())
    }

    fn suggest(&mut self, mode: c_int) -> Result<Vec<Descriptor>, Failure> {
        let attributes = [
            (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Made(self.graph)),
            (CUDNN_ATTR_ENGINEHEUR_MODE, Value::Enum(CUDNN_TYPE_HEUR_MODE, mode)),
        ];
        let heuristic = self.descriptors.make(&describe(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, attributes))?;
        let kind = CUDNN_BACKEND_ENGINECFG_DESCRIPTOR;
        self.descriptors.parts(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, kind, MOST_SUGGESTIONS)
    }

    fn build(&mut self, suggestion: Descriptor) -> Result<Option<Engine>, Failure> {
        let descriptors = &mut self.descriptors;
        for engine in
            descriptors.parts(suggestion, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?
        {
            if descriptors.numerical_notes(engine)?.iter().any(|note| UNSUITABLE.contains(note)) {
                return Ok(None);
            }
        }
        let attributes = [
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Handle),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Made(suggestion)),
        ];
        let descriptor = descriptors.make(&describe(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, attributes))?;
        let workspace = descriptors.size(descriptor, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
        Ok((workspace <= self.most_workspace).then_some(Engine { descriptor, workspace }))
    }
}

fn unless_unsupported<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match outcome {
        Err(failure) if failure.is_unsupported() => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Plan {
    /// `None` if cuDNN has no suitable engine. It must run on the device's thread.
    pub(super) fn new(library: &'static Cudnn, graph: Graph) -> Result<Option<Self>, String> {
        unless_unsupported(Self::search(library, graph))
            .map(Option::flatten)
            .map_err(|failure| failure.to_string())
    }

    fn search(
        library: &'static Cudnn,
        Graph { operations, places, .. }: Graph,
    ) -> Result<Option<Self>, Failure> {
        let mut descriptors = Descriptors::new(library);
        let attributes = [
            (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Handle),
            (CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Described(operations)),
        ];
        let graph = descriptors.make(&describe(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, attributes))?;
        let operand_bytes: usize = places.operands.iter().map(|(_, bytes)| bytes).sum();
        let mut search = Search {
            descriptors,
            graph,
            most_workspace: MOST_WORKSPACE.max(2 * operand_bytes),
            modes: [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK].into(),
            suggestions: VecDeque::new(),
            candidate: None,
        };
        search.advance()?;
        let has_engine = search.candidate.is_some();
        Ok(has_engine.then(|| Self {
            library,
            places,
            proven: OnceLock::new(),
            search: search.into(),
            running: Mutex::default(),
        }))
    }

    /// `operands` are in the order that the graph declared them. It writes the last `written` of them.
    ///
    /// # Panics
    /// If they are smaller than the graph says, or if every engine fails.
    pub(crate) fn run(self: &Arc<Self>, operands: &[&CubeTensor], written: usize) {
        assert!(self.places.fit(operands), "cuDNN's operands do not fit their graph");
        if let Some(engine) = self.proven.get() {
            return self.launch(*engine, operands, written, |outcome| outcome);
        }
        let client = &operands[0].client;
        let search = &mut *self.search.lock().unwrap_or_else(PoisonError::into_inner);
        let mut failures = Vec::new();
        while let Some(engine) = search.candidate {
            let (sender, outcome) = channel();
            self.launch(engine, operands, written, move |outcome| {
                sender.send(outcome).map_err(|error| error.to_string())
            });
            // The device's thread works in order, so this waits for the launch. It does not wait for the device.
            on_device_thread(client, || ());
            match outcome.try_recv() {
                Ok(Ok(())) => {
                    self.proven.get_or_init(|| engine);
                    return;
                }
                Ok(Err(failure)) => failures.push(failure),
                // An operand has an earlier error, which the results now have too.
                Err(_) => return,
            }
            failures.extend(
                on_device_thread(client, || search.advance()).err().map(|failure| failure.to_string()),
            );
        }
        panic!("each of cuDNN's engines has failed: {}", failures.join("; "));
    }

    /// If `conclude` gives an error, so does reading the results.
    fn launch(
        self: &Arc<Self>,
        engine: Engine,
        operands: &[&CubeTensor],
        written: usize,
        conclude: impl FnOnce(Result<(), String>) -> Result<(), String> + Send + 'static,
    ) {
        let bytes = self.places.scratch_bytes + engine.workspace;
        let workspace = (bytes > 0).then(|| allocate(operands[0], bytes, DType::U8));
        let tensors = Vec::from_iter(workspace.iter().chain(operands.iter().copied()));
        let plan = self.clone();
        stream::reach(&tensors, written, move |reached| {
            let Reached { stream, mut addresses, pins: _pins, is_captured } = reached?;
            if is_captured {
                // cuDNN unloads a plan's kernels with it, and the cache of plans can be cleared.
                std::mem::forget(plan.clone());
            }
            let workspace = if bytes > 0 { addresses.remove(0) } else { 0 };
            // SAFETY: `run` has checked the operands' sizes, and they are pinned. Whatever reuses their memory comes
            // later on this stream.
            let outcome = unsafe { plan.execute(engine, stream, addresses, workspace) };
            conclude(outcome.map_err(|failure| failure.to_string()))
        });
    }

    /// # Safety
    /// The addresses must be those of the operands, and `workspace` that of the scratch tensors and then the engine's
    /// own memory. All must stay valid until the stream has run this.
    unsafe fn execute(
        &self,
        engine: Engine,
        stream: *mut c_void,
        addresses: Vec<u64>,
        workspace: u64,
    ) -> Result<(), Failure> {
        let Self { library, places, .. } = self;
        let operands = places.operands.iter().map(|(id, _)| *id).zip(addresses);
        let scratch = places.scratch.iter().map(|(id, offset)| (*id, workspace + *offset as u64));
        let constants = places.constants.iter().map(|(id, bits)| (*id, std::ptr::from_ref(bits) as u64));
        let (ids, addresses) = operands.chain(scratch).chain(constants).unzip();
        let attributes = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(ids)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::Addresses(addresses)),
            (
                CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                Value::Addresses(vec![workspace + places.scratch_bytes as u64]),
            ),
        ];
        let mut descriptors = Descriptors::new(library);
        let pack = descriptors.make(&describe(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, attributes))?;
        let handle = library.handle()?;
        let _running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the descriptors are live, and the caller vouches for the memory.
        unsafe {
            library.check((library.call.set_stream)(handle, stream))?;
            library.check((library.call.execute)(handle, engine.descriptor.0, pack.0))
        }
    }
}
