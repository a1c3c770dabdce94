def test_printed_text_is_in_the_history_of_the_task_that_printed_it(flows, run):
    job = run("""
        tasks:
          - {type: io/print, text: 1.10}
          - {type: core/var, label: Count, value: 7, output: n, post: [{type: io/print, text: "It is ${n}"}]}
          - {type: map, list: [1], iteratee: {type: note, text: a}, post: [{type: io/print, text: Mapped}]}
          - {type: fail, retry: 0, finalize: [{type: io/print, text: Cleaned up}]}
    """)
    *done, failed = (entry for entry in flows.history(job.id) if entry.output or entry.error)
    assert [(entry.output, entry.detail) for entry in done] == [
        ("1.10", None),
        (7, "Count\nIt is 7"),
        (["a"], "Mapped"),
    ]
    assert "Printed:\nCleaned up" in failed.traceback
