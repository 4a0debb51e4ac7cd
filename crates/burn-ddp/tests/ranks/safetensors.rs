//! Published weights in, and files for other programs out.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use ::safetensors::tensor::TensorView;
use ::safetensors::{Dtype, SafeTensors};
use burn::module::{Lora, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{CheckpointConfig, Contents, DdpConfig, Precision, SafetensorsConfig, Sharding};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::lora::{Halve, adapted};

#[derive(Module, Debug)]
struct Mixed {
    layer: Linear,
    by_columns: Linear,
    norm: BatchNorm,
    steps: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

fn mixed(device: &Device) -> Mixed {
    let linear = || LinearConfig::new(2, 3).with_bias(false);
    Mixed {
        layer: linear().init(device),
        by_columns: linear().with_layout(LinearLayout::Col).init(device),
        norm: BatchNormConfig::new(1).init(device),
        steps: Param::initialized(Default::default(), Tensor::zeros([2], device)),
        mask: Param::initialized(Default::default(), Tensor::from_data([false, false], device)),
    }
}

type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// What PyTorch's twin of [`Mixed`] would store.
fn published() -> Tensors {
    let matrix = |first: f32| (vec![3, 2], Vec::from_iter((0..6).map(|at| first + at as f32)));
    let others =
        [("norm.weight", 0.5), ("norm.bias", -2.0), ("norm.running_mean", 3.0), ("norm.running_var", 4.0)];
    let others = others.map(|(name, value)| (name, (vec![1], vec![value])));
    let discrete = [("steps", (vec![2], vec![7.0, -9.0])), ("mask", (vec![2], vec![0.0, 1.0]))];
    let all = [("layer.weight", matrix(1.0)), ("by_columns.weight", matrix(11.0))].into_iter().chain(others);
    all.chain(discrete).map(|(name, tensor)| (format!("net.{name}"), tensor)).collect()
}

fn write(name: &str, tensors: &Tensors, floats: (Dtype, DType)) -> PathBuf {
    let encode = |(name, (shape, values)): (&String, &(Vec<usize>, Vec<f32>))| {
        let (format, dtype) = match name.as_str() {
            "net.steps" => (Dtype::I32, DType::I32),
            "net.mask" => (Dtype::BOOL, DType::U8),
            _ => floats,
        };
        (name.clone(), format, TensorData::new(values.clone(), shape.clone()).convert_dtype(dtype))
    };
    let encoded: Vec<_> = tensors.iter().map(encode).collect();
    let views = encoded.iter().map(|(name, format, data)| {
        (name, TensorView::new(*format, data.shape().to_vec(), data.as_bytes()).unwrap())
    });
    fs::write(scratch().join(name), ::safetensors::serialize(views, None).unwrap()).unwrap();
    scratch().join(name)
}

fn read(file: PathBuf) -> Tensors {
    let decode = |(name, view): (String, TensorView)| {
        let dtype = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            _ => DType::I64,
        };
        let data = TensorData::from_bytes_vec(view.data().to_vec(), view.shape().to_vec(), dtype);
        (name, (view.shape().to_vec(), data.iter().collect()))
    };
    SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap().tensors().into_iter().map(decode).collect()
}

const F32: (Dtype, DType) = (Dtype::F32, DType::F32);

fn files() -> SafetensorsConfig {
    SafetensorsConfig::new().with_rename("^(.)", "net.${1}")
}

#[test]
fn pytorchs_files_load_lazily_in_every_float_type_and_from_an_index() {
    let mut first = published();
    let device = Device::flex().autodiff();
    let second = first.split_off("net.norm");
    write("one.safetensors", &first, (Dtype::F16, DType::F16));
    write("two.safetensors", &second, (Dtype::BF16, DType::BF16));
    let index = "\u{feff}{\"weight_map\": {\"a\": \"one.safetensors\",\r\n\"b\": \"two.safetensors\", \"c\": \"one.safetensors\"}}";
    fs::write(scratch().join("model.safetensors.index.json"), index).unwrap();
    for path in [scratch(), write("whole", &published(), F32)] {
        let model = files().load(&path, mixed(&device)).unwrap();
        assert!(!model.layer.weight.is_initialized() && !model.by_columns.weight.is_initialized());
        let expected = [1, 3, 5, 2, 4, 6, 11, 13, 15, 12, 14, 16].map(|value| value as f32);
        assert_eq!(values(&model), [&expected[..], &[0.5, -2.0, 3.0, 4.0]].concat());
        assert!(model.layer.weight.is_require_grad());
        assert!(
            model.steps.to_data().iter::<i64>().eq([7, -9])
                && model.mask.to_data().iter::<bool>().eq([false, true])
        );
        assert_eq!(values(&mixed(&device).load_record(model.clone().into_record())), values(&model));
    }
    let frozen = files().load(scratch(), mixed(&device).no_grad()).unwrap();
    assert!(!frozen.layer.weight.is_require_grad());
}

#[test]
fn a_matrix_of_many_chunks_keeps_its_order_both_ways() {
    let device = Device::flex();
    let shape = [1100, 500];
    let stored =
        Tensors::from([("weight".into(), (shape.to_vec(), (0..550_000).map(|at| at as f32).collect()))]);
    for is_transposed in [true, false] {
        let [inputs, outputs] = if is_transposed { [shape[1], shape[0]] } else { shape };
        let files = SafetensorsConfig::new().with_transposed_linear(is_transposed);
        let layer = LinearConfig::new(inputs, outputs).with_bias(false).init(&device);
        let layer = files.load(write("in", &stored, F32), layer).unwrap();
        let weight = if is_transposed { layer.weight.val().transpose() } else { layer.weight.val() };
        assert!(weight.to_data().iter::<f32>().eq(stored["weight"].1.iter().copied()));
        files.save(&layer, scratch().join("out")).unwrap();
        assert!(read(scratch().join("out")) == stored);
    }
}

#[test]
fn what_does_not_fit_is_listed_and_what_is_ignored_is_not() {
    let mut tensors = published();
    let device = Device::flex();
    tensors.remove("net.norm.bias");
    tensors.insert("net.norm.num_batches_tracked".into(), (vec![], vec![5.0]));
    tensors.insert("net.layer.weight".into(), (vec![2, 3], vec![0.0; 6]));
    let file = write("odd.safetensors", &tensors, F32);
    assert_mentions(
        files().load(&file, mixed(&device)).unwrap_err(),
        &[
            "odd.safetensors",
            "1 missing from the file: `net.norm.bias`",
            "1 not in the model: `net.norm.num_batches_tracked`",
            "`net.layer.weight` is [2, 3] there, and [3, 2] is needed",
        ],
    );
    let lenient = files().with_ignored("num_batches|bias$").with_ignored(r"^net\.layer\.");
    assert_ne!(values(&lenient.load(&file, mixed(&device)).unwrap())[..6], [0.0; 6]);
    let refusal = |files: SafetensorsConfig, file| files.load(file, mixed(&device)).unwrap_err();
    assert_mentions(
        refusal(files(), write("int", &published(), (Dtype::I8, DType::I8))),
        &["`net.layer.weight` is I8"],
    );
    assert_mentions(
        refusal(files().with_rename("(", ""), file.clone()),
        &["`(` is not a regular expression"],
    );
    assert_mentions(refusal(files().with_rename("by_columns", "layer"), file.clone()), &["would both be"]);
    assert_mentions(refusal(files().with_contents(Contents::Adapters), file), &["no LoRA adapter"]);
}

#[test]
fn a_file_that_is_not_whole_is_named_as_what_it_is() {
    let whole = fs::read(write("whole", &published(), F32)).unwrap();
    let file = scratch().join("part.safetensors");
    let refusal = |path: &PathBuf| files().load(path, mixed(&Device::flex())).unwrap_err();
    assert_mentions(refusal(&scratch()), &["neither model.safetensors nor"]);
    fs::write(scratch().join("model.safetensors.index.json"), r#"{"weight_map": {"a": "part.safetensors"}}"#)
        .unwrap();
    assert_mentions(refusal(&scratch()), &["part.safetensors", "No such file"]);
    let cuts = (0..whole.len()).map(|len| (whole[..len].to_vec(), "cut short"));
    let others = [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n".to_vec(),
            "Git LFS pointer",
        ),
        (b"PK\x03\x04 a pickle of PyTorch's".to_vec(), "not a safetensors file"),
        ([&whole[..], b"more"].concat(), "4 bytes follow"),
        ([&whole[..9], b"!", &whole[10..]].concat(), "header is damaged"),
    ];
    for (bytes, cause) in cuts.chain(others) {
        fs::write(&file, bytes).unwrap();
        assert_mentions(refusal(&scratch()), &["part.safetensors", cause]);
    }
}

#[test]
fn every_stage_exports_what_it_loaded_and_what_burn_would_save() {
    ranks(3, || {
        let (group, device) = join();
        let own = |name: &str| format!("{}-{name}", group.rank());
        let source = write(&own("in"), &published(), F32);
        let [theirs, burns] = ["out/model", "model.bpk"].map(|name| scratch().join(name));
        for (sharding, precision) in
            STAGES.into_iter().flat_map(|stage| [(stage, Precision::Full), (stage, Precision::Bf16)])
        {
            let model = files().load(&source, mixed(&device)).unwrap();
            let mut replica = config(sharding).with_precision(precision).init(&group, model, sgd()).unwrap();
            for files in [files(), files().with_dtype(DType::BF16)] {
                replica.export_safetensors(&files, &theirs).unwrap();
                assert_eq!(read(theirs.clone()), published());
            }
            replica.export(&burns).unwrap();
            let whole = replica.whole_model().unwrap();
            if group.rank() == 0 {
                assert_eq!(fs::read(&burns).unwrap(), whole.into_record().into_bytes().unwrap().to_vec());
            }
        }
    });
}

#[test]
fn adapters_leave_alone_or_merged_from_a_replica_and_from_its_checkpoint() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = config(Sharding::Parameters).init(&group, adapted(&device), fused()).unwrap();
        let mut checkpoints = CheckpointConfig::new(scratch().join("run")).init(&mut replica, &[]).unwrap();
        train(&mut replica, &plain_schedule(0..2, 2));
        checkpoints.save(&mut replica).unwrap();
        checkpoints.wait().unwrap();
        let whole = replica.whole_model().unwrap();
        let file = |contents: Contents| scratch().join(format!("{contents:?}"));
        let files = |contents| SafetensorsConfig::new().with_contents(contents);
        for contents in [Contents::Merged, Contents::Adapters, Contents::Separate] {
            replica.export_safetensors(&files(contents), file(contents)).unwrap();
            let other = scratch().join(group.rank().to_string());
            files(contents).export_checkpoint(scratch().join("run"), &adapted(&device), &other).unwrap();
            assert_eq!(fs::read(other).unwrap(), fs::read(file(contents)).unwrap());
        }
        let load = |contents, net| values(&files(contents).load(file(contents), net).unwrap());
        assert_close(&load(Contents::Merged, Net::new(&device)), &values(&whole.clone().materialize()), 1e-6);
        assert_eq!(load(Contents::Adapters, adapted(&device)), values(&whole));
        assert_eq!(load(Contents::Separate, adapted(&device).valid().map(&mut Halve)), values(&whole));
        let shapes =
            read(file(Contents::Adapters)).into_iter().map(|(name, (shape, _))| format!("{name} {shape:?}"));
        assert_eq!(Vec::from_iter(shapes)[2..], ["stem.lora_A.weight [2, 5]", "stem.lora_B.weight [7, 2]"]);
    });
}

#[test]
fn an_export_that_fails_midway_fails_everywhere_and_leaves_the_old_file() {
    ranks(2, || {
        let (group, device) = join();
        let model =
            vec![LinearConfig::new(100, 100).init(&device), LinearConfig::new(100, 100).init(&device)];
        let mut replica = config(Sharding::Parameters).init(&group, model, sgd()).unwrap();
        let files = SafetensorsConfig::new();
        for name in ["model.safetensors", "model.bpk"] {
            let file = scratch().join("out").join(name);
            let mut export = || {
                if name.ends_with("bpk") {
                    replica.export(&file)
                } else {
                    replica.export_safetensors(&files, &file)
                }
            };
            export().unwrap();
            let before = fs::read(&file).unwrap();
            burn_ddp_testkit::limit_file_size(Some(20_000));
            assert_mentions(export().unwrap_err(), &[name, "on rank 0"]);
            burn_ddp_testkit::limit_file_size(None);
            assert_eq!(fs::read(&file).unwrap(), before);
        }
        assert_eq!(scratch().join("out").read_dir().unwrap().count(), 2);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn no_rank_holds_the_whole_model_from_loading_to_export() {
    const LAYERS: usize = 24;
    ranks(4, || {
        let group = burn_ddp::GroupConfig::new().init().unwrap();
        let config = DdpConfig::new().with_sharding(Sharding::Parameters);
        let file = scratch().join("in");
        let weight = vec![0; 4 << 20];
        if group.rank() == 0 {
            let view = |at| {
                (format!("{at}.weight"), TensorView::new(Dtype::F32, vec![1024, 1024], &weight).unwrap())
            };
            ::safetensors::serialize_to_file((0..LAYERS).map(view), None, &file).unwrap();
        }
        group.barrier().unwrap();
        let device = config.device(&group);
        let files = SafetensorsConfig::new();
        // The program's own code becomes resident as it runs, and is a third of the model's size.
        let peak_without_code = || {
            let code = burn_ddp_common::proc::status("self", "RssFile").unwrap();
            burn_ddp::peak_bytes(&device).unwrap()
                - 1024 * code.trim_end_matches(" kB").parse::<usize>().unwrap()
        };
        let idle = peak_without_code();
        let layers = || {
            Vec::from_iter((0..LAYERS).map(|_| LinearConfig::new(1024, 1024).with_bias(false).init(&device)))
        };
        let model = || burn_ddp::apply_lora(files.load(&file, layers()).unwrap(), Lora::new(2, 2.0));
        let mut replica = config.init(&group, model(), fused()).unwrap();
        let mut run = burn_ddp::RunConfig::new(scratch().join("run"))
            .with_resume(true)
            .init(&mut replica, &[])
            .unwrap();
        replica
            .step(
                LR,
                replica
                    .model()
                    .iter()
                    .fold(wave([2, 1024], 1, &device), |x, layer| burn_ddp::layers::linear(layer, x))
                    .mean(),
            )
            .unwrap();
        run.end_step(&mut replica).unwrap();
        run.finish(&mut replica).unwrap();
        replica.export_safetensors(&files, scratch().join("out")).unwrap();
        if group.rank() == 1 {
            files
                .export_checkpoint(scratch().join("run/checkpoints"), &model(), scratch().join("again"))
                .unwrap();
        }
        let growth = peak_without_code() - idle;
        // A rank's shard, and five layers.
        assert!(growth < (LAYERS / 4 + 5) * weight.len(), "{growth}");
    });
}

fn write_raw(name: &str, header: &str, data: &[u8]) -> std::path::PathBuf {
    let file = scratch().join(name);
    std::fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()).unwrap();
    file
}

#[test]
fn a_scalar_a_prelu_and_unsigned_integers_load() {
    #[derive(Module, Debug)]
    struct Odd {
        scale: burn::module::Param<Tensor<1>>,
        act: burn::nn::PRelu,
        ids: burn::module::Param<Tensor<1, Int>>,
    }
    let device = Device::flex();
    let data = [2.5f32.to_le_bytes(), 0.125f32.to_le_bytes(), 70_000u32.to_le_bytes()].concat();
    // Earlier releases wrote the second name.
    for slope in ["weight", "alpha"] {
        let header = serde_json::json!({
            "scale": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
            format!("act.{slope}"): {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
            "ids": {"dtype": "U32", "shape": [1], "data_offsets": [8, 12]},
        });
        let model = Odd {
            scale: burn::module::Param::from_tensor(Tensor::zeros([1], &device)),
            act: burn::nn::PReluConfig::new().init(&device),
            ids: burn::module::Param::initialized(Default::default(), Tensor::zeros([1], &device)),
        };
        let model =
            SafetensorsConfig::new().load(write_raw("odd", &header.to_string(), &data), model).unwrap();
        assert_eq!((values(&model), model.ids.val().into_scalar::<i64>()), (vec![2.5, 0.125], 70_000));
    }
}

#[test]
fn a_header_with_millions_of_dimensions_is_refused_in_little_memory() {
    ranks(1, || {
        let header = |count| {
            format!(r#"{{"w":{{"dtype":"F32","shape":[1{}],"data_offsets":[0,4]}}}}"#, ",1".repeat(count))
        };
        let files =
            [45_000_000, 1_000_000].map(|count| write_raw(&count.to_string(), &header(count), &[0; 4]));
        burn_ddp_testkit::limit_memory(200 << 20);
        for (file, limit) in files.iter().zip(["limit is 16 MiB", "limit is 64"]) {
            assert_mentions(
                SafetensorsConfig::new().load(file, Net::new(&Device::flex())).unwrap_err(),
                &[limit],
            );
        }
    });
}

#[test]
fn a_frozen_matrix_can_stay_as_it_is_stored_and_is_not_read_before_it_is_used() {
    let device = Device::flex().autodiff();
    let file = scratch().join("half.safetensors");
    let new = || [(); 2].map(|()| LinearConfig::new(5, 3).init(&device));
    SafetensorsConfig::new().with_dtype(DType::BF16).save(&new(), &file).unwrap();
    let load = |as_stored| {
        let [frozen, trained] = new();
        let model = [burn_ddp::apply_lora(frozen, Lora::new(2, 4.0)), trained];
        SafetensorsConfig::new().with_frozen_as_stored(as_stored).load(&file, model).unwrap()
    };
    let [wide, kept] = [false, true].map(load);
    let bytes = |model| DdpConfig::new().estimate_memory(model, 1, 2).unwrap().total();
    assert_eq!(bytes(&wide) - bytes(&kept), 2 * 5 * 3);
    assert!(!kept[0].weight.is_initialized());
    assert_eq!(kept.each_ref().map(|layer| layer.weight.base().dtype()), [DType::BF16, DType::F32]);
    let x = Tensor::<2>::ones([2, 5], &device);
    let [expected, own] =
        [wide, kept].map(|model| burn_ddp::layers::linear(&model[0], x.clone()).into_data());
    assert_eq!(own, expected);
}
