//! CIFAR files, whole and damaged.

use std::fs;
use std::path::PathBuf;

use burn_ddp_testkit::{assert_mentions, scratch};

use crate::{run, start};

const QUICK: &str = "--model resnet8 --batch-size 2 --max-steps 1";

fn records(count: usize, labels: &[u8]) -> Vec<u8> {
    (0..count)
        .flat_map(|record| labels.iter().copied().chain((0..3072).map(move |at| (at * (record + 3)) as u8)))
        .collect()
}

pub fn cifar_10() -> PathBuf {
    let folder = scratch().join("data/cifar-10-batches-bin");
    fs::create_dir_all(&folder).unwrap();
    (1..=5).for_each(|number| {
        fs::write(folder.join(format!("data_batch_{number}.bin")), records(2, &[number])).unwrap()
    });
    fs::write(folder.join("test_batch.bin"), records(3, &[9])).unwrap();
    folder
}

fn archive(name: &str) -> PathBuf {
    let path = scratch().join(name);
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(
        fs::File::create(&path).unwrap(),
        Default::default(),
    ));
    tar.append_dir_all(".", scratch().join("data")).unwrap();
    tar.into_inner().unwrap().finish().unwrap();
    path
}

fn refusal(place: &str) -> String {
    start("out", &format!("{QUICK} --data {place}")).finish().failed()
}

#[test]
fn the_folder_its_parent_and_the_archive_train_alike() {
    cifar_10();
    archive("cifar.tar.gz");
    let [folder, parent, packed] = [
        ("folder", "data/cifar-10-batches-bin"),
        ("parent", "data --download --mirror http://127.0.0.1:0"),
        ("packed", "cifar.tar.gz"),
    ]
    .map(|(out, place)| run(out, &format!("{QUICK} --ranks 2 --data {place}")));
    assert_eq!(folder["test_samples"], 3);
    assert!(
        folder["weights_sha256"] == parent["weights_sha256"]
            && folder["weights_sha256"] == packed["weights_sha256"]
    );
}

#[test]
fn cifar_100_trains_on_its_fine_labels() {
    let folder = scratch().join("data/cifar-100-binary");
    fs::create_dir_all(&folder).unwrap();
    ["train.bin", "test.bin"]
        .iter()
        .for_each(|name| fs::write(folder.join(name), records(4, &[19, 99])).unwrap());
    assert_eq!(run("out", &format!("{QUICK} --data data"))["test_samples"], 4);
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    assert_mentions(refusal("nowhere"), &["nowhere does not exist"]);
    let faults = [
        (Vec::new(), "empty"),
        (records(2, &[1])[..5000].into(), "5000 bytes"),
        (records(1, &[1]), "cut"),
        (records(2, &[10]), "label 10"),
    ];
    for (bytes, fault) in faults {
        fs::write(cifar_10().join("data_batch_3.bin"), bytes).unwrap();
        assert_mentions(refusal("data"), &["data_batch_3.bin", fault]);
    }
    fs::remove_file(cifar_10().join("test_batch.bin")).unwrap();
    assert_mentions(refusal("data"), &["test_batch.bin is missing"]);
    cifar_10();
    let whole = fs::read(archive("cut.tar.gz")).unwrap();
    for len in [0, whole.len() / 2, whole.len() - 3] {
        fs::write(scratch().join("cut.tar.gz"), &whole[..len]).unwrap();
        assert_mentions(refusal("cut.tar.gz"), &["cut.tar.gz"]);
    }
}

#[test]
fn cifars_python_edition_is_refused_with_an_explanation() {
    fs::create_dir_all(scratch().join("data/cifar-10-batches-py")).unwrap();
    fs::write(scratch().join("data/cifar-10-batches-py/data_batch_1"), b"\x80\x02}").unwrap();
    archive("pickles.tar.gz");
    for place in ["data", "data/cifar-10-batches-py", "pickles.tar.gz"] {
        assert_mentions(refusal(place), &["Python edition", "binary version"]);
    }
}
