collect_ignore = ["django_project"]  # test_django.py runs these, each with Django set up in a process of its own
