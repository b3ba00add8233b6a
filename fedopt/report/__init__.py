"""Reports: a page, figures and tables from run and study folders."""
