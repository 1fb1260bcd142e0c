use super::*;
use crate::cli::simulate::number::Decimal;

fn attempt(file: impl AsRef<[u8]>, columns: &str) -> anyhow::Result<(Named<Job>, Vec<String>)> {
    let named = if columns.is_empty() { Columns::default() } else { columns.parse().unwrap() };
    read(Source::new("f".to_owned(), file.as_ref())?, &named, 8)
}

/// Each job as `name gpus submitted+duration/limit`, and then the notices.
fn outcome(file: impl AsRef<[u8]>, columns: &str) -> Vec<String> {
    let (jobs, notices) = attempt(file, columns).unwrap();
    let mut lines = Vec::new();
    for (name, job) in jobs.names.iter().zip(&jobs.items) {
        let limit = job.limit.map(|limit| format!("/{}", Decimal(limit.0))).unwrap_or_default();
        lines.push(format!(
            "{name} {} {}+{}{limit}",
            job.gpus,
            Decimal(job.submitted.0),
            Decimal(job.duration.0)
        ));
    }
    lines.extend(notices);
    lines
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, columns: &str, part: &str) {
    let problem = attempt(file, columns).err().unwrap().to_string();
    assert!(problem.contains(part), "{problem}");
}

const SACCT: &str = "\
JobID|JobName|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES
1|\"open, quote|COMPLETED|2026-06-01T09:00:00|2026-06-01T09:05:00|2026-06-02T10:05:00|1-01:00:00|UNLIMITED|cpu=8,gres/gpu:a100=2,gres/gpu=2
1.batch|batch|COMPLETED|2026-06-01T09:05:00|2026-06-01T09:05:00|2026-06-02T10:05:00|1-01:00:00||cpu=8,gres/gpu=2
2_0|a|b|CANCELLED by 123|2026-06-01T09:01:00|2026-06-01T09:01:00|2026-06-01T09:11:30|10:30|01:00:00|gres/gpu:v100=1
2_[1-9%2]|a|PENDING|2026-06-01T09:01:00|Unknown|Unknown|00:00:00|Partition_Limit|
3+1|het|TIMEOUT|2026-06-01T09:02:00|2026-06-01T09:02:00|2026-06-01T09:03:10|00:01:10|00:01:00|gres/gpu=4
4|gone|CANCELLED by 0|2026-06-01T09:03:00|None|2026-06-01T09:04:00|00:00:00|10:00|
5|gone|CANCELLED by 0|2026-06-01T09:03:00|2026-06-01T09:04:00|2026-06-01T09:04:00|00:00:00|10:00|
6|busy|RUNNING|2026-06-01T09:03:00|2026-06-01T09:04:00|Unknown|00:07:00|10:00|gres/gpu=1
7|cpu|COMPLETED|2026-06-01T08:00:00|2026-06-01T09:04:00|2026-06-01T09:05:00|00:01:00|10:00|cpu=4,gres/gpumem=0
8|wide|COMPLETED|2026-06-01T09:03:00|2026-06-01T09:04:00|2026-06-01T09:05:00|00:01:00|10:00|gres/gpu=16,node=2
";

#[test]
fn sacct_gives_the_jobs_that_ran_on_gpus() {
    let expected = [
        "1 2 0+90000",
        "2_0 1 60+630/3600",
        "3+1 4 120+70/70",
        "left out 6 jobs: 3 never started, 1 with no end, 1 with no GPU, 1 with more than a node's 8",
        "skipped 1 job step",
    ];
    assert_eq!(outcome(SACCT, ""), expected);
    assert_eq!(outcome(SACCT.replace('\n', "|\n"), ""), expected);
    assert_eq!(outcome(SACCT, "id=JobID,submit=Submit,duration=Elapsed,gpus=AllocTRES"), expected);
}

#[test]
fn sacct_may_have_other_fields_in_another_order() {
    let raw = "ReqTRES|TimelimitRaw|ElapsedRaw|JobIDRaw|Submit\ngres/gpu=2|5|90|7|2026-06-01T09:00:00\ngres/gpu=2|5|0|8|2026-06-01T09:00:00\n";
    assert_eq!(
        outcome(raw, ""),
        [
            "7 2 0+90/300",
            "left out 1 job: 1 never started",
            "without End or State, a job that is still running counts as if it had ended"
        ]
    );
    let old = "End|AllocTRES|AllocGRES|Start|Submit|JobID\n1780000100|cpu=1|gpu:3|1780000040|1780000000|7\n";
    assert_eq!(outcome(old, ""), ["7 3 1780000000+60"]);
    let saved =
        "JobID,Submit,Elapsed,State,AllocTRES\n7,2026-06-01 09:00,0:01:00,FAILED,\"cpu=1,gres/gpu=2\"\n";
    assert_eq!(outcome(saved, ""), ["7 2 0+60"]);
    assert_refused(saved.replace("2026-06-01 09:00", "46174.375"), "", "a spreadsheet's count of days");
    assert_refused("Submit|Elapsed|AllocTRES\n0|1|gres/gpu=1\n", "", "sacct -P -o JobID,");
}

#[test]
fn sacct_rows_that_repeat_or_are_broken_are_counted() {
    let header = "JobID|JobName|Submit|Elapsed|State|AllocTRES|Comment\n";
    let first = "7|a|0|10|REQUEUED|gres/gpu=1|\n";
    let file = format!(
        "{header}{first}{header}{first}7|a|50|20|FAILED|gres/gpu=1|\n8|a|b|60|5|FAILED|gres/gpu=1|\n9|a|70"
    );
    assert_eq!(
        outcome(file, ""),
        [
            "7 1 0+10",
            "7#5 1 50+20",
            "left out 1 job: 1 listed before",
            "left out 2 lines with more or fewer fields than the header; export no free text, such as JobName",
            "kept 1 job whose id an earlier one has, as ID#LINE"
        ]
    );
}

#[test]
fn steps_are_skipped_whichever_columns_are_named() {
    let rows = "7|train|0|10|FAILED|gres/gpu=1\n7.0|python|0|10|FAILED|gres/gpu=1\n";
    let sacct = format!("JobID|JobName|Submit|Elapsed|State|AllocTRES\n{rows}");
    assert_eq!(outcome(sacct, "id=JobName"), ["train 1 0+10", "skipped 1 job step"]);
    let retitled = format!("Job ID|Job Name|Submit|Elapsed|State|Alloc TRES\n{rows}");
    assert_eq!(outcome(retitled, "gpus=Alloc TRES"), ["7 1 0+10", "skipped 1 job step"]);
}

#[test]
fn a_log_with_slurms_plainer_titles_keeps_jobs_that_are_alike() {
    assert_eq!(outcome("submit,start,end,n\n0.5,1,3,1\n0.5,1,3,1\n", "gpus=n"), ["2 1 0.5+2", "3 1 0.5+2"]);
}

#[test]
fn helios_and_acme_run_from_start_to_end() {
    let helios = "job_id,user,vc,gpu_num,cpu_num,node_num,state,submit_time,start_time,end_time,duration,queue\n\
                  11,uA,vcB,4,16,1,FAILED,2020-05-01 23:59:00,2020-05-02 00:00:00,2020-05-02 00:02:00,120,60\n\
                  12,uA,vcB,0,1,1,COMPLETED,2020-05-02 00:00:00,2020-05-02 00:00:00,2020-05-02 00:00:09,9,0\n";
    assert_eq!(outcome(helios, ""), ["11 4 0+120", "left out 1 job: 1 with no GPU"]);
    let kalos = "job_id,gpu_num,state,submit_time,start_time,end_time,fail_time,duration,queue\n\
                 a,8,FAILED,2023-06-01 10:00:00+00:00,2023-06-01 10:00:10+00:00,2023-06-01 10:00:30+00:00,,30,10.0\n\
                 b,1,COMPLETED,2023-06-01 18:01:00+08:00,2023-06-01 18:01:00+08:00,2023-06-01 18:02:00+08:00,,60,0.0\n\
                 c,1,CANCELLED,2023-06-01 10:02:00+00:00,,2023-06-01 10:03:00+00:00,,60,\n\
                 d,1,FAILED,2023-06-01 10:02:00+00:00,2023-06-01 10:04:00+00:00,2023-06-01 10:03:00+00:00,,60,\n";
    assert_eq!(
        outcome(kalos, ""),
        ["a 8 0+20", "b 1 60+60", "left out 2 jobs: 1 never started, 1 with times out of order"]
    );
}

#[test]
fn alibabas_2020_tasks_take_their_instances_percents() {
    let tasks = "j1,worker,4.0,Terminated,100.0,160.0,400.0,29.296875,50.0,T4\n\
                 j1,ps,1.0,Terminated,100.0,160.0,600.0,29.296875,,\n\
                 j2,tensorflow,1.0,Failed,130.0,135.0,600.0,10.0,25.0,MISC\n\
                 j3,worker,1.0,Running,140.0,,600.0,10.0,800.0,V100\n";
    let expected = [
        "j1/worker 2 100+60",
        "j2/tensorflow 1 130+5",
        "left out 2 jobs: 1 with no end, 1 with no GPU",
        "rounded 1 job up to whole GPUs",
        "each job is submitted at its recorded start, so the waits that it really had are lost",
    ];
    assert_eq!(outcome(tasks, ""), expected);
    assert_eq!(outcome(tasks.replace(',', "\t"), ""), expected);
    let header = "job_name,task_name,inst_num,status,start_time,end_time,plan_cpu,plan_mem,plan_gpu,gpu_type";
    assert_eq!(outcome(format!("{header}\n{tasks}"), ""), expected);
}

#[test]
fn alibabas_later_traces_are_read() {
    let pods = "name,num_gpu,gpu_milli,pod_phase,creation_time,deletion_time,scheduled_time\n\
                p0,1,300,Running,10,100,15\np1,2,1000,Pending,20,30,\n";
    assert_eq!(
        outcome(pods, ""),
        ["p0 1 10+85", "left out 1 job: 1 never started", "rounded 1 job up to whole GPUs"]
    );
    let services = "instance_sn,gpu_request,creation_time,scheduled_time,deletion_time\ni0,1,,,9.0\ni1,1,5.0,6.0,\ni2,1,5.0,6.0,9.0\n";
    assert_eq!(outcome(services, ""), ["i2 1 5+3", "left out 2 jobs: 1 with no end, 1 with no submit time"]);
    assert_eq!(
        outcome("job_name,gpu_request,worker_num,submit_time,duration\n7,2,3,5,60\n", ""),
        ["7 6 5+60"]
    );
}

#[test]
fn other_columns_are_listed_and_can_be_named() {
    let file = "Log of May\nQueued At;Run time;Cards;Began;Done\n2026-05-01 08:00;00:10:00;2;2026-05-01 08:01;2026-05-01 08:03\n";
    assert_refused(
        file,
        "",
        "f:2: no column is known to hold submit, duration, gpus; the columns are Queued At, Run time, Cards, Began, \
         Done. Say which with --columns submit=NAME,duration=NAME,gpus=NAME",
    );
    assert_eq!(outcome(file, "submit=queued at,duration=Run time,gpus=cards"), ["3 2 0+600"]);
    assert_eq!(outcome(file, "submit=queued_at,start=began,end=done,gpus=cards"), ["3 2 0+120"]);
    assert_refused(
        file,
        "submit=queued at,duration=length,gpus=cards",
        "--columns names length, which is missing",
    );
    assert_refused(file, "submit=queued at,duration=done,gpus=cards", "is a date; it must be a length");
    for (option, problem) in [("gpus", "write it like"), ("cpus=a", "isn't a field"), ("id=a,id=b", "twice")]
    {
        assert!(option.parse::<Columns>().unwrap_err().contains(problem), "{option}");
    }
}

#[test]
fn gpuyards_own_file_takes_dates_and_no_gaps() {
    let own = |rows: &str| format!("job_id,num_gpu,submit_time,duration,time_limit,state,end_time\n{rows}");
    assert_eq!(outcome(own("1.5,1,0.25,2,0,RUNNING,\n"), ""), ["1.5 1 0.25+2"]);
    assert_eq!(
        outcome(own("a,1,2026-05-01 00:01:00,90,1:00:00\nb,1,2026-05-01,5\n"), ""),
        [
            "a 1 60+90/3600",
            "b 1 0+5",
            "times that are plain numbers are taken as seconds, since others are dates or HH:MM:SS"
        ]
    );
    for (rows, problem) in [
        ("a,1,0,\n", "f:2: duration is empty"),
        ("a,1,0,1\na,1,0,1\n", "f:3: job_id `a` is on line 2 too"),
        (
            "a,1,2026-05-01,1\nb,1,60,1\n",
            "f:3: submit_time `60` is a number, but the first job's time is a date",
        ),
        ("a,1,2026-05-01T09:00Z,1\nb,1,2026-05-01T09:00,1\n", "is a date without a UTC offset"),
        ("a,1,0,1,,\"open\nb,1,0,1\n", "f:2: a quotation mark is never closed"),
        ("a,0,0,1\n", "(left out 1 job: 1 with no GPU)"),
    ] {
        assert_refused(own(rows), "", problem);
    }
}

#[test]
fn bytes_that_are_not_utf8_never_merge_two_jobs() {
    let header = b"job_id,num_gpu,submit_time,duration,user\r";
    assert_eq!(outcome([&header[..], b"a,1,1\xc2\xa0000,2,Ren\xe9\r"].concat(), ""), ["a 1 1000+2"]);
    let twins = [&header[..], b"\xe9,1,0,2,\r\xe8,1,0,2,\r"].concat();
    assert_refused(&twins, "", "save the file as UTF-8");
    assert_eq!(outcome(&twins, "id=job_id")[..2], ["\u{fffd} 1 0+2", "\u{fffd}#3 1 0+2"]);
}
