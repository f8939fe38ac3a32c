site_name: cupyops
theme: readthedocs

nav:
  - index.md
  - install.md
  - Guides: [splatting.md, restoration.md, projection.md, mri.md]
  - Operators:
      [arrays.md, ssim.md, resize.md, crop_resize.md, bilateral.md, bilateral_grid.md, mode_seeking.md]
  - Inverse problems: [solvers.md, proximal.md, gradients.md]
  - Frameworks: [torch.md, jax.md, dask.md]
  - Reference: [moving.md, storage.md, speed.md, api.md]
  - Internals: [architecture.md, generator.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false}
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            filters: ["!^_"]
            show_bases: false
            merge_init_into_class: true
