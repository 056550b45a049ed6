//! Finding the numbers of kernel functions. aya would first build every type of the kernel, and a node's first policy
//! must be in place sooner than a pod can start.

const FUNCTION: u32 = 12;

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.get(4 * index..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// `None` unless all are there.
pub(super) fn function_ids<const N: usize>(btf: &[u8], wanted: [&str; N]) -> Option<[i32; N]> {
    let body = btf.get(word(btf, 1)? as usize..)?;
    let section = |index| body.get(word(btf, index)? as usize..)?.get(..word(btf, index + 1)? as usize);
    let (mut types, names) = (section(2)?, section(4)?);
    let (mut ids, mut missing, mut id) = ([0; N], N, 0);
    while missing > 0 {
        id += 1;
        let info = word(types, 1)?;
        let (kind, members) = (info >> 24 & 0x1f, info as usize & 0xffff);
        if kind == FUNCTION {
            let name = names.get(word(types, 0)? as usize..)?;
            let is_named = |wanted: &&str| name.get(wanted.len()) == Some(&0) && name.starts_with(wanted.as_bytes());
            if let Some(index) = wanted.iter().position(is_named).filter(|&index| ids[index] == 0) {
                (ids[index], missing) = (id, missing - 1);
            }
        }
        types = types.get(4 * (3 + trailing_words(kind, members)?)..)?;
    }
    Some(ids)
}

/// What follows the three words that every type has. The kinds are those of `linux/btf.h`.
fn trailing_words(kind: u32, members: usize) -> Option<usize> {
    Some(match kind {
        2 | 7..=12 | 16 | 18 => 0,
        1 | 14 | 17 => 1,
        3 => 3,
        6 | 13 => 2 * members,
        4 | 5 | 15 | 19 => 3 * members,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_function_of_the_whole_name_is_found_and_a_cut_file_finds_none() {
        let (structure, function) = ([1, 4 << 24 | 1, 4, 0, 0, 0], |name| [name, FUNCTION << 24, 0]);
        let types = [&structure[..], &function(3), &function(1)].concat();
        let header = [0x0001_eb9f, 24, 0, 4 * types.len() as u32, 4 * types.len() as u32, 6];
        let btf = Vec::from_iter(header.into_iter().chain(types).flat_map(u32::to_ne_bytes).chain(*b"\0a\0ab\0"));
        assert_eq!([function_ids(&btf, ["a", "ab"]), function_ids(&btf, ["a", "c"])], [Some([3, 2]), None]);
        assert!((0..btf.len()).all(|len| function_ids(&btf[..len], ["a"]).is_none()));
    }
}
