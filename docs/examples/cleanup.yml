# Ends one job by hand. The id goes through a variable, so it is never read as shell code,
# and aicrun takes digits only.
name: Clean up a job
on:
  workflow_dispatch:
    inputs:
      job:
        description: The job's id
        type: number
        required: true

permissions: {}

jobs:
  cleanup:
    runs-on: self-hosted
    steps:
      - run: aicrun cleanup --job "$JOB"
        env:
          AICRUN_HOST: ${{ vars.HEAD_NODE }}
          JOB: ${{ inputs.job }}
