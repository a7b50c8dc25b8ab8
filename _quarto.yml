# `make docs` builds the site. Paths are relative to nbs/, where a link to this file lies.
project:
  type: website

execute:
  enabled: false # pages show their stored outputs

format:
  html:
    theme: default
    css: styles.css
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    html-math-method: mathml # the browser draws it, so the site needs no network
    filters: [equation_numbers.lua]
    grid:
      sidebar-width: 290px
      body-width: 980px

website:
  title: dcs_fscil
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - text: Start here
        href: index.ipynb
      - section: The method
        contents:
          - text: Overview
            href: guide/method.ipynb
          - section: Data
            contents: data/*
          - section: The classifier
            contents: classifier/*
          - section: Generators and the sampler
            contents: diffusion/*
          - section: Rewards
            contents: rewards/*
          - section: Methods
            contents: methods/*
          - section: The learner
            contents: learner/*
          - guide/equations.ipynb
      - section: Tutorials
        contents:
          - guide/own_classes.ipynb
          - guide/own_method.ipynb
          - guide/own_generator.ipynb
          - guide/several_devices.ipynb
      - section: The papers
        contents:
          - guide/reproducing.ipynb
          - guide/readings.ipynb
          - section: Experiment notebooks
            contents: experiments/*
      - section: Results
        contents:
          - results/01_benchmarks.ipynb
          - results/02_plus.ipynb
          - results/03_savc.ipynb
          - results/04_dcs_studies.ipynb
          - results/05_speed.ipynb
          - results/06_leaderboard.ipynb
          - results/07_own_photos.ipynb
      - section: Reference
        contents:
          - guide/settings.ipynb
          - guide/files.ipynb
      - section: The rest of the code
        contents:
          - section: Foundations
            contents: core/*
          - section: Running experiments
            contents: experiment/*
          - section: Reports
            contents: report/*
          - section: Studies
            contents: studies/*
          - bench.ipynb
          - cli.ipynb
          - package.ipynb
