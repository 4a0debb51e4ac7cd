//! Files and folders of data, in each of their formats.

use std::io::Write;
use std::sync::Arc;

use burn_ddp_testkit::{assert_mentions, scratch};
use flate2::write::GzEncoder;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

use crate::{chats, held_out, json_lines, losses, run, sentences, set_up, set_up_chats, write};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Chats of two messages, laid out as Arrow writes them.
fn parquet(chats: &[Value]) -> Vec<u8> {
    parquet_under(Compression::SNAPPY, chats)
}

fn parquet_under(compression: Compression, chats: &[Value]) -> Vec<u8> {
    let schema =
        "message schema { required group messages (LIST) { repeated group list { required group element {
        required binary role (STRING); required binary content (STRING); } } } }";
    let settings = WriterProperties::builder().set_compression(compression).build();
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, settings.into()).unwrap();
    for chats in chats.chunks(16) {
        let mut group = writer.next_row_group().unwrap();
        for name in ["role", "content"] {
            let messages = chats.iter().flat_map(|chat| chat["messages"].as_array().unwrap());
            let values =
                Vec::from_iter(messages.map(|message| ByteArray::from(message[name].as_str().unwrap())));
            let [defined, repeated] = [[1, 1], [0, 1]].map(|levels| levels.repeat(chats.len()));
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&values, Some(&defined), Some(&repeated)).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn every_form_of_a_file_trains_as_the_plain_one_does() {
    set_up_chats();
    let records = chats(40);
    let lines = json_lines(records.clone());
    let halves = [json_lines(records[..9].to_vec()), json_lines(records[9..].to_vec())];
    let files = [
        ("a.jsonl", lines.clone().into_bytes()),
        ("a.jl", lines.clone().into()),
        ("a.jsonl.00", lines.clone().into()),
        ("a.jsonl.gz", halves.each_ref().map(|half| gzip(half.as_bytes())).concat()),
        ("a.jsonl.zst", zstd::encode_all(lines.as_bytes(), 3).unwrap()),
        ("a.json", format!("\u{feff}{:#}", json!(records)).into()),
        ("a.parquet", parquet(&records)),
        ("a.parquet.gz", gzip(&parquet(&records))),
        ("b.parquet", parquet_under(Compression::BROTLI(Default::default()), &records)),
        (
            "b.jsonl.zst",
            [b"\x50\x2a\x4d\x18\x04\0\0\0size", &zstd::encode_all(lines.as_bytes(), 3).unwrap()[..]].concat(),
        ),
        ("joined.jsonl", halves.each_ref().map(|half| format!("\u{feff}{half}")).concat().into()),
        ("wide.jsonl", format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a.txt --format json", lines.into()),
    ];
    write("set/a/1.jsonl", &halves[0]);
    write("set/b.jsonl", &halves[1]);
    for other in ["README.md", "LICENSE", "prepare.py", "b.jsonl.bak", "dataset_infos.json", "sizes.csv"] {
        write(&format!("set/{other}"), "the red dog");
    }
    write("set/.gitattributes", "the old dog");
    let train = |number: usize, text: &str| {
        losses(&number.to_string(), &format!("--text {text} --context 32 --max-steps 2"))
    };
    let expected = train(files.len(), "set");
    for (number, (text, bytes)) in files.into_iter().enumerate() {
        write(text.split(' ').next().unwrap(), bytes);
        assert_eq!(train(number, text), expected, "{text}");
    }
}

#[test]
fn a_file_that_is_not_what_it_seems_is_named_with_its_cause() {
    set_up_chats();
    let lines = json_lines(chats(900));
    let packed = gzip(lines.as_bytes());
    let mut rows = chats(20);
    rows[17]["messages"][1]["role"] = "bot".into();
    let cases: [(&str, Vec<u8>, &[&str]); 10] = [
        ("a.csv", "text\nthe cat".into(), &["table", "--format text"]),
        ("a.txt", lines.clone().into(), &["--format json"]),
        ("b.parquet", "version https://git-lfs.github.com/spec/v1\n".into(), &["Git LFS"]),
        ("c.parquet", parquet(&rows)[..200].into(), &["as Parquet"]),
        ("d.parquet", parquet(&rows), &["row 18", "bot"]),
        ("a.jsonl.gz", packed[..packed.len() / 2].into(), &["could not read"]),
        (
            "a.jsonl",
            "{\"text\": \"a\"}\n\n{\"text\": \"a\"\n{\"text\": \"a\"}".into(),
            &["line 3 of", "not JSON"],
        ),
        ("a.json", "[\n{\"text\": \"a\"},\n{\n\"text\": 1}]".into(), &["line 3 of", "not a string"]),
        ("b.jsonl", b"{\"text\": \"caf\xe9\"}".into(), &["line 1 of", "not UTF-8"]),
        (
            "c.jsonl",
            format!("{{\"text\": \"{}\"}}", "a".repeat(33 << 20)).into(),
            &["line 1 of", "at most 32 MiB"],
        ),
    ];
    for (name, bytes, words) in cases {
        write(name, bytes);
        assert_mentions(run(&format!("--text {name}")).failed(), &[words, &[name]].concat());
    }
    assert!(!scratch().join("runs").exists());
}

#[test]
fn a_folder_of_short_files_trains_and_at_most_a_tenth_of_it_is_held_out() {
    set_up();
    for (number, sentence) in sentences(400).iter().enumerate() {
        write(&format!("notes/{number}.txt"), sentence);
    }
    let output = run("--text notes --out notes/run --max-steps 1").succeeded();
    assert_mentions(output, &["400 records of 3200 tokens"]);
    assert_eq!(held_out("notes/run").concat().len(), 320);
}

#[test]
fn a_line_that_spans_several_chunks_keeps_every_token() {
    set_up();
    let line = sentences(12_000).join(" ");
    write("line.txt", &line);
    write("line.jsonl", json!({"text": line}).to_string());
    assert_mentions(
        run("--text line.txt line.jsonl --max-steps 0").succeeded(),
        &["2 records of 168002 tokens"],
    );
}
