use std::sync::Arc;

use super::*;

#[test]
fn hashes_do_not_depend_on_how_the_bytes_arrive() {
    const MIB: usize = 1 << 20;
    let mut random = fastrand::Rng::with_seed(1);
    for size in [0, MIB, MIB + 1, 2 * MIB, 3 * MIB - 1] {
        let bytes = rig::data(1, size);
        let mut hasher = FileHasher::new(size as u64);
        bytes.chunks(random.usize(1000..2 * MIB)).for_each(|piece| hasher.update(piece));
        let chunks = Chunks { size: MIB as u64, sha256: bytes.chunks(MIB).map(Digest::of).collect() };
        assert_eq!(hasher.finish(), (Digest::of(&bytes), (size > MIB).then_some(chunks)));
    }
}

#[test]
fn chunks_grow_with_the_file() {
    let mib_for_gib = |gib: u64| Chunks::size_for(gib << 30).map(|size| size >> 20);
    let sizes = [1, 2, 5, 512, 513, 8192, 8193].map(mib_for_gib);
    assert_eq!(sizes, [Some(1), Some(2), Some(8), Some(8), Some(16), Some(128), None]);
}

#[tokio::test]
async fn many_parts_stream_in_order_and_their_count_is_checked() {
    let (root, mut head) = (tempfile::tempdir().unwrap(), Head { sorted: true, ..Head::default() });
    let paths: Vec<_> = (0..45_000).map(|number| format!("train/{number:08}.jpg")).collect();
    for paths in paths.chunks(7000) {
        let files = paths.iter().map(|path| File { path: path.clone(), ..File::default() });
        let lines: String = files.map(|file| serde_json::to_string(&file).unwrap() + "\n").collect();
        let (part, stored) = Part::encode(lines.as_bytes()).unwrap();
        rig::write_file(root.path().join(part.path()), stored);
        head.parts.push(part);
    }
    head.file_count = Some(45_001);
    let mut files = Files::new(Arc::new(head), PartsAt::Directory(root.path().into()));
    let mut read = Vec::new();
    let end = loop {
        match files.next().await {
            Ok(Some(batch)) => read.extend(batch.into_iter().map(|file| file.path)),
            end => break end,
        }
    };
    assert!(read == paths);
    assert!(end.unwrap_err().to_string().ends_with("file_count is 45001, but it lists 45000"));
    assert!(files.next().await.is_err(), "a list that failed must never seem to have ended");
}
