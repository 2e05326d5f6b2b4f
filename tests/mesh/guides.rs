//! Runs the `sh` blocks of the tutorial and of each guide, and checks the output that their `# prints`
//! comments promise. Each guide starts from the mesh that steps 1 and 2 of the tutorial set up.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Mesh, Port, follow, script};

const TUTORIAL: &str = "docs/tutorial.md";

/// The first command of the tutorial's step 3. The commands before it are the set-up for every guide.
const AFTER_SETUP: &str = "waypost --dir shop routes";

/// Kills the agents that a failed recipe has left running in a folder.
///
/// The tutorial's `start` writes `SITE.pid` and its `stop` removes that file, so a recipe that reaches its
/// end leaves nothing to kill.
struct AgentGuard<'a>(&'a Path);

impl Drop for AgentGuard<'_> {
    fn drop(&mut self) {
        let files = fs::read_dir(self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let pid_files = files.filter(|path| path.extension().is_some_and(|extension| extension == "pid"));
        for pid in pid_files.filter_map(|path| read_pid(&path)) {
            // An error means that the agent has already exited.
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

fn read_pid(path: &Path) -> Option<Pid> {
    Pid::from_raw(fs::read_to_string(path).ok()?.trim().parse().ok()?)
}

/// Runs a recipe in an empty folder, with reserved ports in place of those that the manual names.
fn run_recipe(recipe: &str) {
    let [hq, depot, standby] = [(); 3].map(|()| Port::reserve());
    let recipe = recipe
        .replace("127.0.0.1:7400", &hq.address().to_string())
        .replace("127.0.0.1:7401", &depot.address().to_string())
        .replace("127.0.0.1:7402", &standby.address().to_string())
        .replace("$DATABASE", "$WAYPOST_TEST_POSTGRES");

    // `follow` runs in the parent of a site's folder. The recipe makes its own sites there.
    let unused = Mesh::new().blank("unused");
    let _agents = AgentGuard(unused.dir.parent().unwrap());
    follow(&recipe, &unused);
}

fn run_guide(name: &str) {
    let tutorial = script(TUTORIAL);
    let (setup, _) = tutorial.split_once(AFTER_SETUP).expect("the tutorial's step 3 shows the routes");
    let guide = script(&format!("docs/guides/{name}.md"));
    run_recipe(&format!("{setup}{guide}"));
}

#[test]
fn tutorial_answers_a_request_across_an_outage() {
    run_recipe(&script(TUTORIAL));
}

#[test]
#[ignore = "it needs Python, so only .ci/run runs it"]
fn sales_reach_the_database_exactly_once() {
    run_guide("shops-to-database");
}

#[test]
fn latest_price_list_reaches_offline_and_new_shops() {
    run_guide("price-list");
}

#[test]
fn files_move_across_an_outage() {
    run_guide("moving-files");
}

#[test]
fn head_office_is_restored_and_then_replaced() {
    run_guide("head-office-recovery");
}

#[test]
#[ignore = "it needs the database that WAYPOST_TEST_POSTGRES names; .ci/run runs it"]
fn head_office_in_postgres_outlives_its_machine() {
    run_guide("growing-head-office");
}

#[test]
fn patterns_from_other_brokers_work() {
    run_guide("migrating");
}

#[test]
fn misaddressed_and_rejected_message_is_recovered() {
    run_guide("troubleshooting");
}

#[test]
fn sites_are_run_from_head_office() {
    run_guide("one-seat");
}

#[test]
fn outage_of_a_captured_mesh_is_predicted() {
    run_guide("what-if");
}
