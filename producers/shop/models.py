"""The shop's customers and their products."""

from django.db import models


class Customer(models.Model):
    name = models.SlugField(primary_key=True)
    tone = models.TextField(default="plain")


class Product(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    name = models.TextField()
    text = models.TextField(default="")
    indexed_text = models.TextField(default="")
