use super::*;

/// The flags that are added to `line`, in order of their names.
fn added(line: &str, variables: &[(&str, &str)], file: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.toml");
    std::fs::write(&path, file).unwrap();
    let variables = [variables, &[("SHARDWELL_CONFIG", path.to_str().unwrap())]].concat();
    let lookup =
        |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into());
    let typed: Vec<OsString> = ["shardwell"].into_iter().chain(line.split(' ')).map(Into::into).collect();
    let mut all = complete(typed.clone(), lookup).map_err(|error| format!("{error:#}"))?;
    command().try_get_matches_from(&all).map_err(|error| error.to_string())?;
    all.retain(|argument| !typed.contains(argument));
    all.sort();
    Ok(all.join(" ".as_ref()).to_string_lossy().replace(folder.path().to_str().unwrap(), "HERE"))
}

#[test]
fn a_flag_beats_a_variable_which_beats_a_table_which_beats_the_top() {
    let file = "name = 'top'\ndomain = 'top'\nmemory = 1\ngrace = '1s'\n[node]\ndomain = 'table'\nmemory = 2\ngrace = '2s'";
    let variables = [("SHARDWELL_MEMORY", " 3 "), ("SHARDWELL_GRACE", "3s"), ("SHARDWELL_NAME", "")];
    assert_eq!(added("node --grace 4s", &variables, file).unwrap(), "--domain=table --memory=3 --name=top");
}

#[test]
fn each_command_takes_only_its_own_settings() {
    let file = "masters = ['a:1', 'b:1']\ntoken_file = 't'\ntls = true\nmemory = 5\n[master]\npeers = 'a:1'";
    for (line, variables, expected) in [
        ("put --tls=no -- -key", &[][..], "--masters=a:1,b:1 --token-file=HERE/t"),
        ("members remove a:1", &[("SHARDWELL_TOKEN", "x")], "--masters=a:1,b:1 --tls=true"),
        ("up", &[("SHARDWELL_PORT", "tcp://x"), ("SHARDWELL_TLS", "Off")], "--tls=Off --token-file=HERE/t"),
        ("master --join b:1 --tls --token-file u", &[], ""),
        ("run -- true", &[], ""),
    ] {
        assert_eq!(added(line, variables, file).unwrap(), expected, "{line}");
    }
}

#[test]
fn a_file_means_the_same_however_it_is_typed() {
    let clean = added("node", &[], "[node]\nmemory = '4 GiB'\nrepair-rate = 1024\n").unwrap();
    for text in [
        "\u{feff}# ours\r\n[ Node ]\r\n\tMEMORY=\" 4 GiB \"\r\nRepair_Rate = 1_024\r\n",
        "node.memory = '4 GiB'\n'repair rate' = 0x400",
    ] {
        assert_eq!(added("node", &[], text).unwrap(), clean, "{text}");
    }
}

#[test]
fn a_mistake_is_named_with_its_place() {
    for (file, complaint) in [
        ("\nmemroy = 1", "line 2: there is no setting \"memroy\"; did you mean \"memory\"?"),
        ("[master]\nlease = 1", "in [master]; did you mean \"lease-ttl\"?"),
        ("[nodes]", "did you mean [node]?"),
        ("token = 'hush'", "did you mean \"token-file\"?"),
        ("token = hush", "line 1 is not TOML"),
        ("memory = 1\nMemory = 2", "lines 1 and 2"),
        ("memory = [[1]]", "memory takes text"),
        ("memory = 'lots'", "memory, on line 1 of"),
        ("memory = 1\nlog-format = 'xml'", "one of text, json"),
        (&format!("memory = {}", "[".repeat(100_000)), "not TOML"),
        (&" ".repeat(2 << 20), "larger than"),
    ] {
        let error = added("node", &[], file).unwrap_err();
        assert!(error.contains(complaint) && !error.contains("hush"), "{file:.30}: {error}");
    }
    assert!(added("node", &[("SHARDWELL_MEMORY", "x")], "").unwrap_err().starts_with("SHARDWELL_MEMORY: "));
}
