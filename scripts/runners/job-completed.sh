#!/bin/bash
# A GitHub runner's job-completed hook: ends the runs that the job started and did not see through.
# A hook that fails would fail the job, and trouble with cleaning up must never do that.
PATH=$(dirname "$0"):$PATH aicrun cleanup --ci-job || echo "::warning title=aicrun::not everything could be cleaned up"
