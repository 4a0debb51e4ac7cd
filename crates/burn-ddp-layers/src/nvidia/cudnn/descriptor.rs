//! cuDNN's descriptors. Each is written down as a [`Description`], which is plain data, and then made in one call.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::rc::Rc;

use super::ffi::*;
use super::{Cudnn, Failure};
use crate::nvidia::plans::Object;

/// A kind of descriptor, and its attributes.
pub(super) struct Description {
    kind: c_int,
    attributes: Vec<(c_int, Value)>,
}

pub(super) enum Value {
    /// The enum's type, and its value.
    Enum(c_int, c_int),
    Bool(bool),
    Integers(Vec<i64>),
    Float(f32),
    Double(f64),
    /// The handle of the thread that makes the descriptor.
    Handle,
    /// cuDNN keeps them, and does not read through them yet.
    Addresses(Vec<u64>),
    Described(Vec<Rc<Description>>),
    /// A descriptor of the same [`Descriptors`].
    Made(Descriptor),
}

impl Value {
    pub(super) fn sizes(sizes: &[usize]) -> Self {
        Self::Integers(sizes.iter().map(|size| *size as i64).collect())
    }

    pub(super) fn data_type(data_type: c_int) -> Self {
        Self::Enum(CUDNN_TYPE_DATA_TYPE, data_type)
    }
}

impl From<Rc<Description>> for Value {
    fn from(description: Rc<Description>) -> Self {
        Self::Described(vec![description])
    }
}

pub(super) fn describe(kind: c_int, attributes: impl IntoIterator<Item = (c_int, Value)>) -> Rc<Description> {
    Rc::new(Description { kind, attributes: attributes.into_iter().collect() })
}

/// One that lives as long as the [`Descriptors`] that made it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Descriptor(pub(super) *mut c_void);

// SAFETY: it is only an address. Its `Descriptors`, which are not `Sync`, use it, and so does a plan under its lock.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

/// Makes and owns descriptors.
pub(super) struct Descriptors {
    library: &'static Cudnn,
    objects: Vec<Object>,
}

impl Descriptors {
    pub(super) fn new(library: &'static Cudnn) -> Self {
        Self { library, objects: Vec::new() }
    }

    fn create(&mut self, kind: c_int) -> Result<Descriptor, Failure> {
        let Self { library, objects } = self;
        // SAFETY: it writes one descriptor.
        let create = |raw| library.check(unsafe { (library.call.create_descriptor)(kind, raw) });
        // SAFETY: that function destroys a descriptor of any kind.
        let object = unsafe { Object::new(create, library.call.destroy_descriptor) }?;
        let descriptor = Descriptor(object.raw);
        objects.push(object);
        Ok(descriptor)
    }

    /// Makes and finalizes a descriptor, after those that it refers to.
    pub(super) fn make(&mut self, description: &Description) -> Result<Descriptor, Failure> {
        self.make_once(description, &mut HashMap::new())
    }

    /// Operations share their tensors, so `made` has each description that has been met.
    fn make_once(
        &mut self,
        description: &Description,
        made: &mut HashMap<*const Description, Descriptor>,
    ) -> Result<Descriptor, Failure> {
        if let Some(descriptor) = made.get(&std::ptr::from_ref(description)) {
            return Ok(*descriptor);
        }
        let own = self.create(description.kind)?;
        for (name, value) in &description.attributes {
            match value {
                Value::Enum(of, value) => self.set(own, *name, *of, &[*value]),
                Value::Bool(value) => self.set(own, *name, CUDNN_TYPE_BOOLEAN, &[*value]),
                Value::Integers(values) => self.set(own, *name, CUDNN_TYPE_INT64, values),
                Value::Float(value) => self.set(own, *name, CUDNN_TYPE_FLOAT, &[*value]),
                Value::Double(value) => self.set(own, *name, CUDNN_TYPE_DOUBLE, &[*value]),
                Value::Handle => self.set(own, *name, CUDNN_TYPE_HANDLE, &[self.library.handle()?]),
                Value::Addresses(addresses) => self.set(own, *name, CUDNN_TYPE_VOID_PTR, addresses),
                Value::Made(part) => self.set(own, *name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[self.live(*part)]),
                Value::Described(parts) => {
                    let parts: Vec<_> =
                        parts.iter().map(|part| self.make_once(part, made)).collect::<Result<_, _>>()?;
                    self.set(own, *name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &parts)
                }
            }?;
        }
        // SAFETY: the descriptor is live.
        self.library.check(unsafe { (self.library.call.finalize)(own.0) })?;
        made.insert(description, own);
        Ok(own)
    }

    /// The address of a descriptor, which is live because it is one of these.
    fn live(&self, descriptor: Descriptor) -> *mut c_void {
        assert!(
            self.objects.iter().rev().any(|object| object.raw == descriptor.0),
            "a descriptor has another owner"
        );
        descriptor.0
    }

    fn set<T>(&self, descriptor: Descriptor, name: c_int, of: c_int, values: &[T]) -> Result<(), Failure> {
        assert_eq!(size_of::<T>(), element_size(of));
        let count = values.len() as i64;
        // SAFETY: the descriptor is live, and cuDNN reads `count` values after it has checked their type.
        self.library.check(unsafe {
            (self.library.call.set)(self.live(descriptor), name, of, count, values.as_ptr().cast())
        })
    }

    /// Overwrites the first of `values`, and drops the rest.
    fn get<T>(
        &self,
        descriptor: Descriptor,
        name: c_int,
        of: c_int,
        mut values: Vec<T>,
    ) -> Result<Vec<T>, Failure> {
        assert_eq!(size_of::<T>(), element_size(of));
        let room = values.len() as i64;
        let mut count = 0;
        // SAFETY: the descriptor is live, and cuDNN writes at most `room` values after it has checked their type.
        self.library.check(unsafe {
            (self.library.call.get)(
                self.live(descriptor),
                name,
                of,
                room,
                &mut count,
                values.as_mut_ptr().cast(),
            )
        })?;
        values.truncate(count as usize);
        Ok(values)
    }

    pub(super) fn size(&self, descriptor: Descriptor, name: c_int) -> Result<usize, Failure> {
        Ok(self.get(descriptor, name, CUDNN_TYPE_INT64, vec![0i64])?.iter().sum::<i64>() as usize)
    }

    pub(super) fn numerical_notes(&self, engine: Descriptor) -> Result<Vec<c_int>, Failure> {
        /// cuDNN 9.29 has eleven kinds.
        const MOST: usize = 32;
        self.get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, vec![0; MOST])
    }

    /// An attribute that is up to `most` descriptors of one `kind`.
    pub(super) fn parts(
        &mut self,
        descriptor: Descriptor,
        name: c_int,
        kind: c_int,
        most: usize,
    ) -> Result<Vec<Descriptor>, Failure> {
        let empty = (0..most).map(|_| self.create(kind)).collect::<Result<_, _>>()?;
        self.get(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, empty)
    }
}

/// The bytes that cuDNN reads or writes for each value of this type.
fn element_size(of: c_int) -> usize {
    match of {
        CUDNN_TYPE_BOOLEAN => size_of::<bool>(),
        CUDNN_TYPE_INT64 | CUDNN_TYPE_DOUBLE => size_of::<i64>(),
        CUDNN_TYPE_HANDLE | CUDNN_TYPE_VOID_PTR | CUDNN_TYPE_BACKEND_DESCRIPTOR => size_of::<*mut c_void>(),
        // A float, or one of the enums.
        _ => size_of::<c_int>(),
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // A later descriptor may refer to an earlier one.
        while self.objects.pop().is_some() {}
    }
}
